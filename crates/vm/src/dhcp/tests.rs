use super::*;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 7];

/// Each route is `DESTINATION` or `DESTINATION GATEWAY`.
fn lease(address: &str, routes: &[&str]) -> Lease {
    let route = |text: &&str| {
        let mut words = text.split(' ');
        (words.next().unwrap().parse().unwrap(), words.next().map(|via| via.parse().unwrap()))
    };
    Lease {
        server: Ipv4Addr::new(169, 254, 0, 1),
        mac: MAC,
        address: address.parse().unwrap(),
        routes: routes.iter().map(route).collect(),
        mtu: 1450,
        hostname: "web".into(),
        name_servers: vec![Ipv4Addr::new(10, 96, 0, 10)],
        search: vec!["a.b".into(), "c".into()],
    }
}

fn request(options: &[u8]) -> Vec<u8> {
    let mut fixed = [0; FIXED];
    fixed[..8].copy_from_slice(&[1, 1, 6, 0, 0xde, 0xad, 0xbe, 0xef]);
    fixed[HARDWARE_ADDRESS..][..6].copy_from_slice(&MAC);
    [&fixed[..], &COOKIE, options, &[option::END]].concat()
}

fn told(lease: &Lease, options: &[u8], code: u8) -> Option<Vec<u8>> {
    find(&lease.answer(&request(options))?[FIXED + 4..], code).map(Vec::from)
}

const DISCOVERY: &[u8] = &[0, 53, 1, DISCOVER];

#[test]
fn an_offer_has_all_that_the_pod_has() {
    let lease = lease("10.1.0.7/32", &["0.0.0.0/0 10.1.0.1"]);
    let answer = lease.answer(&request(DISCOVERY)).unwrap();
    assert_eq!(answer[..8], [2, 1, 6, 0, 0xde, 0xad, 0xbe, 0xef]);
    assert_eq!(answer[YOUR_ADDRESS..][..4], [10, 1, 0, 7]);
    let expected: [(u8, &[u8]); 7] = [
        (53, &[OFFER]),
        (51, &[255; 4]),
        (3, &[10, 1, 0, 1]),
        (6, &[10, 96, 0, 10]),
        (12, b"web"),
        (26, &[5, 170]),
        (119, b"\x01a\x01b\0\x01c\0"),
    ];
    for (code, value) in expected {
        assert_eq!(told(&lease, DISCOVERY, code).as_deref(), Some(value), "option {code}");
    }
}

#[test]
fn routes_suit_each_kind_of_network() {
    let check = |address, routes: &[&str], mask: [u8; 4], expected: &[u8]| {
        let lease = lease(address, routes);
        assert_eq!(told(&lease, DISCOVERY, option::MASK).unwrap(), mask);
        assert_eq!(told(&lease, DISCOVERY, option::ROUTES).unwrap(), expected);
    };
    let (default, gateway) = ([0, 10, 1, 0, 1], [32, 10, 1, 0, 1, 0, 0, 0, 0]);
    // berth's own, the bridge plugin, and the ptp plugin.
    check("10.1.0.7/32", &["0.0.0.0/0 10.1.0.1"], [255; 4], &[&gateway[..], &default].concat());
    check("10.1.0.7/24", &["0.0.0.0/0 10.1.0.1", "10.1.0.0/24"], [255, 255, 255, 0], &default);
    check(
        "10.1.0.7/24",
        &["0.0.0.0/0 10.1.0.1", "10.1.0.0/24 10.1.0.1", "10.1.0.1/32"],
        [255; 4],
        &[&gateway[..], &default, &[24, 10, 1, 0, 10, 1, 0, 1]].concat(),
    );
}

#[test]
fn only_the_pods_address_is_granted() {
    let lease = lease("10.1.0.7/32", &[]);
    let kind = |last| told(&lease, &[53, 1, REQUEST, 50, 4, 10, 1, 0, last], option::KIND);
    assert_eq!((kind(7), kind(8)), (Some(vec![ACK]), Some(vec![NAK])));
    let other = Lease { mac: [2; 6], ..lease.clone() };
    assert_eq!(other.answer(&request(DISCOVERY)), None);
}

#[test]
fn a_cut_request_gets_no_answer() {
    let (lease, whole) = (lease("10.1.0.7/32", &[]), request(&[12, 2, b'h', b'i', 53, 1, 1]));
    for length in 0..whole.len() - 1 {
        assert_eq!(lease.answer(&whole[..length]), None, "{length} bytes");
    }
}

#[test]
fn a_long_search_list_is_cut_to_what_the_client_reads() {
    let mut lease = lease("10.1.0.7/32", &[]);
    lease.search = (0..32).map(|index| format!("{index}.{}", "x".repeat(60))).collect();
    let length = |options| lease.answer(&request(options)).unwrap().len() + HEADERS;
    assert!((500..=576).contains(&length(DISCOVERY)));
    assert!((1200..=1280).contains(&length(&[53, 1, DISCOVER, 57, 2, 5, 220])));
}
