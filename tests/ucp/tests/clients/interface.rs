//! The library against UCX's headers, and against UCX itself.

use std::collections::BTreeSet;

use laneway_ucp_tests::{TRANSPORTS, on_laneway, shell};

use crate::abi::{CONSTANTS, LAYOUTS, Status};

#[test]
#[ignore = "needs UCX's headers"]
fn every_size_offset_and_constant_is_that_of_the_headers() {
    let status = [("sizeof(ucs_status_t)", size_of::<Status>() as i128)];
    let facts = CONSTANTS.iter().chain(LAYOUTS).chain(&status);
    let claims: String = facts.map(|(fact, value)| format!("_Static_assert(({fact}) == {value}, \"\");\n")).collect();
    let script = r#"echo "$CLAIMS" | build "$OMPI" -include ucp/api/ucp.h -fsyntax-only -x c -"#;
    shell(60, &[("CLAIMS", &claims)], script);
}

#[test]
#[ignore = "needs UCX's headers"]
fn the_library_has_ucxs_name_and_exports_its_public_functions_and_nothing_else() {
    let names = |script| shell(60, &[], script).lines().map(String::from).collect::<BTreeSet<_>>();
    let mut declared = names(
        r#"echo '#include <ucp/api/device/ucp_host.h>' >host.c
        build "$OMPI" -include ucp/api/ucp.h -fsyntax-only -aux-info declared host.c
        grep '/ucp/api/.* extern ' declared | grep -o 'ucp_[a-z0-9_]* (' | tr -d ' ('"#,
    );
    assert!(declared.contains("ucp_tag_send_nbx"));
    declared.extend(["ucs_log_dispatch", "ucs_status_string"].map(String::from));
    assert_eq!(names(r#"nm --dynamic --defined-only --format=just-symbols "$BUILD/libucp.so""#), declared);

    let linking = shell(60, &[], r#"readelf --dynamic "$BUILD/libucp.so""#);
    assert!(linking.contains("soname: [libucp.so.0]") && !linking.contains("library: [libuc"), "{linking}");
}

const BUILD: &str = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS"/contract/*.c -lucp -o contract"#;

#[test]
#[ignore = "needs UCX"]
fn what_clients_expect_holds_on_ucx_and_on_laneway() {
    let count = |kind| shell(60, &[], &format!(r#"cat "$PROGRAMS"/contract/*.c | grep -c ^{kind}"#)).trim().parse();
    let shared: usize = count("CASE").unwrap();
    for (list, _) in TRANSPORTS {
        let said = shell(120, &[("UCX_TLS", list)], &format!("{BUILD}; ./contract"));
        assert_eq!(said.matches("passed: ").count(), shared, "{said}");
    }
    let cases = shared + count("LANEWAY_CASE").unwrap();
    for said in on_laneway(120, cases, &format!("{BUILD}; laneway run -- ./contract laneway")) {
        assert_eq!(said.matches("it goes on taking them").count(), 1, "{said}");
    }
}

#[test]
#[ignore = "needs UCX's headers, and the stand-in CUDA driver beside this test"]
fn an_atomics_operand_and_reply_may_be_on_a_device() {
    let stand_in = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    let script = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS"/device_atomics.c -lucp -o atomics
        ln -s "$STAND_IN" libcuda.so.1
        LD_LIBRARY_PATH=$PWD laneway run -- ./atomics"#;
    assert_eq!(shell(60, &[("STAND_IN", stand_in.to_str().unwrap())], script), "the word is 7, and was 40\n");
}

#[test]
#[ignore = "needs UCX's headers, libmlx5, and the software adapter beside this test"]
fn atomics_need_no_polling_target_where_an_adapter_does_them() {
    const GUESSED: &str = "whole ends\nhalf waits\nallocated waits\nwide ends\n";
    const ON_THE_CPU: &str = "whole waits\nhalf waits\nallocated waits\nwide waits\n";
    const ON_THE_ADAPTER: &str = "whole ends\nhalf waits\nallocated ends\nwide ends\n";
    let stand_in = std::env::current_exe().unwrap().with_file_name("libmlx5_stand_in.so");
    for (variables, settings, expected) in [
        ("UCX_TLS=rc,tcp,self", "ATOMIC_MODE=device TLS=rc,tcp", ON_THE_ADAPTER),
        ("UCX_TLS=rc,tcp,sm,self", "ATOMIC_MODE=device TLS=rc,tcp,sm", ON_THE_ADAPTER),
        ("UCX_TLS=rc,tcp,self", "ATOMIC_MODE=cpu TLS=rc,tcp", ON_THE_CPU),
        ("UCX_TLS=rc,tcp,self WITHOUT_AMO=1", "ATOMIC_MODE=device TLS=rc,tcp", ON_THE_CPU),
        ("UCX_TLS=tcp,self", "ATOMIC_MODE=device TLS=tcp", ON_THE_CPU),
        ("UCX_TLS=rc,tcp,self", "ATOMIC_MODE=guess TLS=rc,tcp", GUESSED),
        // A peer with no adapter has its atomics relayed, and one on the host maps what was allocated.
        ("UCX_TLS=rc,tcp,self", "ATOMIC_MODE=guess TLS=tcp", ON_THE_CPU),
        ("UCX_TLS=rc,tcp,self", "ATOMIC_MODE=device TLS=tcp", ON_THE_CPU),
        ("UCX_TLS=rc,tcp,sm,self", "ATOMIC_MODE=guess TLS=rc,tcp,sm", ON_THE_ADAPTER),
        // Only a job on one host has its CPUs keep that.
        (
            "UCX_TLS=rc,tcp,sm,self",
            "ATOMIC_MODE=guess TLS=tcp,sm",
            "whole waits\nhalf waits\nallocated ends\nwide waits\n",
        ),
        (
            "UCX_TLS=rc,tcp,sm,self ONE_HOST=1",
            "ATOMIC_MODE=guess TLS=tcp,sm",
            "whole waits\nhalf waits\nallocated ends\nwide ends\n",
        ),
    ] {
        let script = format!(
            r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS"/adapter_atomics.c -lucp -o atomics
            export {variables} UCX_NET_DEVICES=lo,mlx5_0:1 LANEWAY_LOG=error
            LD_PRELOAD="$BUILD/libucp.so $STAND_IN" ./atomics {settings}"#
        );
        assert_eq!(shell(90, &[("STAND_IN", stand_in.to_str().unwrap())], &script), expected, "{script}");
    }
}

#[test]
#[ignore = "needs UCX's headers"]
fn a_sender_that_closes_and_exits_loses_nothing() {
    let script = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS"/last_messages.c -lucp -o last
        for _ in 1 2 3 4 5 6 7 8 9 10; do laneway run -- ./last; done"#;
    shell(120, &[("UCX_TLS", "tcp")], script);
}

#[test]
#[ignore = "needs UCX's headers"]
fn a_server_does_not_grow_as_its_clients_come_and_go() {
    let script = r#"build "$OMPI" -Wall -Wextra -Werror "$PROGRAMS"/{contract/main,passing_clients}.c -lucp -o server
        laneway run -- ./server laneway"#;
    assert!(shell(300, &[("UCX_TLS", "sm")], script).contains("passed: "));
}

#[test]
#[ignore = "needs UCX and valgrind"]
fn the_contract_runs_with_no_bad_access_and_no_leak() {
    // Valgrind sees nothing of what another process copies in, and cannot place a mapping as one case does.
    let said = shell(
        300,
        &[("UCX_TLS", "sm"), ("LANEWAY_MM_CROSS_MEMORY", "off")],
        &format!(
            r#"{BUILD}; laneway run -- valgrind -q --fair-sched=yes --error-exitcode=9 --leak-check=full \
            --errors-for-leak-kinds=definite --show-leak-kinds=definite --suppressions="$PROGRAMS"/../../valgrind.supp \
            ./contract laneway a_get_after_a_fence_sees_the_put_in_any_kind_of_memory"#
        ),
    );
    assert!(said.contains("passed: ") && !said.contains("FAILED"), "{said}");
}
