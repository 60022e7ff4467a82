use marcot_api::{Size, Span};

use super::*;

fn rates() -> Rates {
    Rates::parse(include_str!("../rates.toml")).unwrap()
}

fn on(day: &str, request: EstimateCost) -> Bill {
    estimate(&request, &rates(), format!("{day}T12:00Z").parse().unwrap()).unwrap()
}

fn priced(request: EstimateCost) -> Bill {
    on("2026-08-08", request)
}

fn amount(bill: &Bill, items: &[&str]) -> String {
    let chosen = bill.items.iter().filter(|it| items.contains(&&*it.item));
    chosen.map(|it| it.amount.unwrap()).fold(Money::default(), plus).0.to_string()
}

fn span(text: &str) -> Option<Span> {
    Some(text.parse().unwrap())
}

#[test]
fn an_hour_and_a_suspension_cost_what_the_price_list_says() {
    let hour = priced(EstimateCost::default());
    assert_eq!(amount(&hour, &["cpu", "memory"]), "0.12610008");
    assert_eq!(hour.total.unwrap().0.to_string(), "0.1291936198");
    assert!(!hour.lower_bound && hour.warnings.is_empty());
    assert!(hour.items.iter().all(|it| it.basis == Basis::Projected));

    let paused = priced(EstimateCost { suspended: span("1h"), ..EstimateCost::default() });
    // A launch, and a cycle of 0.0106889674.
    assert_eq!(amount(&paused, &["snapshot_read", "snapshot_write"]), "0.0137825072");
    assert_eq!(amount(&paused, &["snapshot_storage"]), "0.0373333296", "a week at least");

    let (size, architecture) = (Some(Size(512 << 20)), Some("amd64".into()));
    let many = priced(EstimateCost { size, architecture, count: Some(1000), ..EstimateCost::default() });
    assert_eq!(amount(&many, &["cpu", "memory"]), "37.17243");
}

#[test]
fn what_has_no_price_makes_a_lower_bound_and_is_never_zero() {
    let built = priced(EstimateCost { image: span("30d"), ..EstimateCost::default() });
    assert!(built.lower_bound && built.warnings[0].contains("`build`"));
    assert_eq!(built.items.iter().find(|it| it.item == "build").unwrap().amount, None);
    assert!(priced(EstimateCost { region: Some("eu-west-1".into()), ..EstimateCost::default() }).lower_bound);

    let bare = Rates::parse("date = '2026-08-07'\nregions = ['here']").unwrap();
    let unknown = estimate(&EstimateCost::default(), &bare, Timestamp::UNIX_EPOCH).unwrap();
    assert_eq!((unknown.total, unknown.lower_bound), (None, true));
}

#[test]
fn old_rates_warn() {
    assert!(on("2026-11-05", EstimateCost::default()).warnings.is_empty());
    let late = on("2026-11-06", EstimateCost::default());
    assert!(late.warnings[0].contains("91 days") && !late.lower_bound);
}

#[test]
fn the_largest_plan_does_not_overflow() {
    let (most, long) = (Some(u32::MAX), span("36500d"));
    let plan =
        EstimateCost { count: most, suspensions: most, running: long, suspended: long, ..Default::default() };
    assert!(priced(plan).total.unwrap() > "1000000000000000".parse().unwrap());
}

#[test]
fn money_buys_whole_seconds() {
    let time = |money: &str, architecture: &str| {
        let machine = Machine { size: Baseline(2048), architecture: architecture.into() };
        rates().time_for(money.parse().unwrap(), &machine).map(|it| it.as_secs())
    };
    assert_eq!([time("0.12610008", "aarch64"), time("$0.1261", "aarch64")], [Some(3600), Some(3599)]);
    assert_eq!(time("1", "riscv64"), None);
    assert!(["", "-1", "1e3", "1,5", "1_0", "€1", "1.2.3"].iter().all(|text| text.parse::<Money>().is_err()));
}

#[test]
fn a_guest_gets_the_smallest_size_that_holds_it() {
    let size = |memory: Option<u64>, cpus| Baseline::for_guest(memory.map(|it| Size(it << 30)), cpus).ok();
    let sizes = [size(None, None), size(Some(2), None), size(Some(3), None), size(Some(1), Some(9.0))];
    assert_eq!(sizes, [2048, 512, 1024, 8192].map(|it| Some(Baseline(it))));
    assert_eq!([size(Some(33), None), size(None, Some(16.5)), size(None, Some(f64::NAN))], [None; 3]);
    assert!(Baseline::of(Some(Size(3 << 30))).is_err());
}
