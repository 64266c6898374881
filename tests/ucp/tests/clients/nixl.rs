//! NIXL from its wheel, moving a KV cache in host memory between two processes.

use laneway_ucp_tests::{on_laneway, shell};

/// Blocks and their bytes: more than one system call takes, of an odd length, and long.
const SHAPES: [(usize, usize); 3] = [(4096, 256), (256, 4099), (8, 1 << 20)];

fn script(arguments: &str) -> String {
    let shapes = SHAPES.map(|(blocks, block)| format!("{blocks}x{block}")).join(",");
    let program = r#"laneway run -- "$WHEELS/bin/python" "$PROGRAMS/kv_transfer.py""#;
    format!("{program} --layers 4 --seconds 0 --shapes {shapes} {arguments}")
}

#[track_caller]
fn assert_right(text: &str) {
    for (operation, (blocks, block)) in ["READ", "WRITE"].into_iter().flat_map(|it| SHAPES.map(|shape| (it, shape))) {
        let row = format!(r#"{{"operation": "{operation}", "blocks": {blocks}, "block": {block}, "right": true,"#);
        assert!(text.contains(&row), "no row begins with {row}\n{text}");
    }
    assert!(!text.contains("WARN laneway") && !text.contains("ERROR laneway"), "{text}");
}

#[track_caller]
fn moves_a_cache(variables: &str, arguments: &str) {
    on_laneway(100, 2, &format!("{variables} {}", script(arguments))).iter().for_each(|text| assert_right(text));
}

#[test]
#[ignore = "needs NIXL"]
fn nixl_runs_on_laneway_even_if_told_to_bind_to_its_own_ucx() {
    moves_a_cache("NIXL_UCX_DEEPBIND=1 NIXL_UCX_EXPECTED_SONAME=libucp-", "");
}

#[test]
#[ignore = "needs NIXL"]
fn nixl_needs_no_progress_thread() {
    moves_a_cache("", "--no-thread --step-ms 1");
}

#[test]
#[ignore = "needs NIXL"]
fn nixl_posts_from_four_threads() {
    moves_a_cache("", "--threads 4");
}

#[test]
#[ignore = "needs NIXL"]
fn nixl_posts_scatter_gather_lists() {
    moves_a_cache("NIXL_UCX_SGL_ENABLE=1", "");
}

/// The target has no thread, makes no call after it has given out its keys, and is stopped while the bytes move.
#[test]
#[ignore = "needs NIXL"]
fn nixl_needs_nothing_of_a_target_on_the_same_host() {
    let variables = [("UCX_TLS", "sm,self"), ("LANEWAY_LOG", "info")];
    let text = shell(100, &variables, &script("--no-thread --stop-target"));
    assert_eq!(text.matches("libucp is Laneway").count(), 2, "{text}");
    assert_right(&text);
}
