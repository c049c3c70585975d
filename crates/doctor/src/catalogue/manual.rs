//! Keeps docs/faults.md true. `BERTH_WRITE_DOCS=1 cargo test -p berth-doctor manual` rewrites it.

use berth_fault::Code;

use super::CATALOGUE;
use super::template::{Details, fill};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/faults.md");
const MARK: &str =
    "<!-- The rest is generated from crates/doctor/catalogue and crates/fault. -->\n";

fn generated() -> String {
    let mut kinds: Vec<_> = CATALOGUE.kinds.iter().collect();
    kinds.sort_by_key(|kind| kind.code.name());
    let mut page = String::new();
    for kind in kinds {
        let (Some(sees), Some(cause)) = (&kind.sees, &kind.cause) else { continue };
        let general = |template| fill(template, &Details::new());
        page += &format!("\n### {}\n\n- **You see** {sees}.\n", kind.code.name());
        page += &format!("- **Cause:** {cause}.\n- **Fix:** {}.\n", general(&kind.fix));
        if let (Some(suspects), Some(check)) = (&kind.suspects, &kind.check) {
            page += &format!("- **Looks the same:** {}.\n", general(suspects));
            page += &format!("- **To be sure:** `{}`\n", general(check));
        }
    }
    page += "\n## All codes\n\n| Code | Means |\n|---|---|\n";
    page.extend(
        Code::ALL.iter().map(|code| format!("| `{}` | {} |\n", code.name(), code.meaning())),
    );
    page
}

#[test]
fn matches_the_catalogue() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (introduction, rest) = page.split_once(MARK).expect("the page has its mark");
    if std::env::var_os("BERTH_WRITE_DOCS").is_some() {
        return std::fs::write(PAGE, [introduction, MARK, &generated()].concat()).unwrap();
    }
    assert!(rest == generated(), "run: BERTH_WRITE_DOCS=1 cargo test -p berth-doctor manual");
}
