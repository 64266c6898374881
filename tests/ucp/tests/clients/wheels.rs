//! UCXX and Dask from their wheels, and what they and NIXL rely on.

use laneway_ucp_tests::{TRANSPORTS, on_laneway, shell};

#[test]
#[ignore = "needs UCXX and Dask"]
fn dask_computes_over_ucxx_with_no_warning() {
    let texts = on_laneway(200, 3, r#"laneway run -- "$WHEELS/bin/python" "$PROGRAMS/dask_over_ucxx.py""#);
    for (text, (list, _)) in texts.iter().zip(TRANSPORTS) {
        assert!(text.contains(&format!("settings: {list} auto")) && text.contains("the job is right"), "{text}");
        assert!(!text.contains("WARN laneway") && !text.contains("ERROR laneway"), "{text}");
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_worker_that_was_armed_once_hears_every_message_on_ucx_and_on_laneway() {
    let build = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS/armed_once.c" -lucp -o program"#;
    let on_ucx = TRANSPORTS.map(|(list, _)| shell(60, &[("UCX_TLS", list)], &format!("{build}; ./program")));
    for text in on_ucx.into_iter().chain(on_laneway(60, 1, &format!("{build}; laneway run -- ./program"))) {
        assert!(text.contains("it is right"), "{text}");
    }
}

#[test]
#[ignore = "needs UCX"]
fn libucs_gets_the_calls_meant_for_it_and_need_not_be_there() {
    const SAID: &str = "said -1 two 3 4% 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 9";
    let build = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS/without_libucs.c" -o program"#;
    let status = |text: &str| text.lines().find(|line| line.starts_with("status: ")).unwrap().to_owned();

    let [on_ucx, with] = ["", "laneway run"].map(|run| shell(60, &[], &format!("{build} -lucs; {run} ./program")));
    assert!(with.contains("CLIENT WARN") && with.contains(SAID) && status(&with) == status(&on_ucx), "{with}");

    let without = shell(60, &[], &format!(r#"{build} "$BUILD/libucp.so"; laneway run ./program"#));
    let is_logged = |line: &str| line.contains("WARN laneway: ") && line.ends_with(&format!("client.c:7: {SAID}"));
    assert!(without.lines().any(is_logged), "{without}");
    assert_eq!(status(&without), "status: the deadline passed");
}
