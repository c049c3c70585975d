//! Tenants' routers on one host.

use std::io::ErrorKind;
use std::net::SocketAddr;

use berth_network::services::{Frontend, Protocol, Proxy, Route};
use berth_network::tenant::{API_SERVER, Breach, Gate, Lodger, Refused, Router, exits};
use berth_network::{Namespace, Routing, Uplink};
use berth_rig::{HOST_ADDRESS, sh};

use crate::world::{OTHER_TAG, Peer, TAG, ip, net, test, with_services};

#[test]
fn a_router_lets_out_only_its_pods_and_only_where_they_may_go() {
    test(async |host| {
        let (outside, node) = (Peer::outside(&host), Peer::new(&host, HOST_ADDRESS));
        let (api_server, daemon) =
            (node.listen(), std::net::TcpListener::bind("0.0.0.0:0").unwrap());
        let SocketAddr::V4(address) = api_server.local_addr().unwrap() else { unreachable!() };
        let lodger = Lodger { id: 7, api_server: address, ranges: vec![net("10.244.0.0/16")] };
        let gate =
            Gate { address: HOST_ADDRESS, nodes: [HOST_ADDRESS].into(), lodgers: vec![lodger] };
        gate.write(&host, TAG).await.unwrap();

        let uplink = Uplink::find(&host, HOST_ADDRESS, Routing::Auto).await.unwrap();
        let router =
            Router::new(Namespace::create().unwrap(), &host, [TAG, OTHER_TAG], 7, uplink).unwrap();
        router.set_exits(&exits(&[], &[])).await.unwrap();
        let vpc = router.open(net("10.244.0.0/24")).await.unwrap();
        vpc.set_cluster(with_services()).await.unwrap();
        let (pod, stray) =
            (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "11.244.0.2").await);
        assert_eq!(
            (pod.dial(&stray), stray.dial(&pod)),
            (pod.address.into(), stray.address.into())
        );
        assert_eq!([pod.dial(&outside), stray.dial(&outside)], [HOST_ADDRESS; 2]);
        pod.connect(*API_SERVER.ip(), API_SERVER.port()).unwrap();

        // Another address of the node is stopped by the gate, since the router cannot know of it.
        sh("ip address add 192.0.2.1/32 dev eth0");
        let refusal =
            pod.connect(ip("192.0.2.1"), daemon.local_addr().unwrap().port()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

        // The node itself stays inside, even by way of a Service.
        let (inside, bait) = (Peer::new(router.namespace(), vpc.gateway()), outside.listen());
        let frontend =
            Frontend { address: Some(ip("10.96.0.9").into()), protocol: Protocol::Tcp, port: 80 };
        let proxy = Proxy::new(router.namespace(), OTHER_TAG, vpc.pod_range()).unwrap();
        proxy
            .apply([(frontend, Some(Route::to([bait.local_addr().unwrap()])))].into())
            .await
            .unwrap();
        pod.connect(ip("10.96.0.9"), 80).unwrap();
        assert_eq!(inside.dial(&pod), vpc.gateway());
        assert_eq!(inside.refusal("10.96.0.9"), ErrorKind::ConnectionRefused);
        let refused =
            Refused { breach: Breach::Outside, sender: vpc.gateway(), address: outside.address };
        assert_eq!(router.refusals().await.unwrap(), [refused]);

        sh(&format!("ip link delete t{TAG}0007"));
        router.mend().await.unwrap();
        assert_eq!(pod.dial(&outside), HOST_ADDRESS);
        router.set_exits(&[]).await.unwrap();
        assert_eq!(pod.refusal("203.0.113.7"), ErrorKind::ConnectionRefused);
    });
}
