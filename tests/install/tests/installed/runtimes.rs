//! Programs in C, C++ and Fortran.

use laneway_install_tests::{Folder, assert_says, installed, quoted, read};

const STRICT: &str = "-g -Wall -Wextra -Werror";
const VALGRIND: &str = "valgrind -q --error-exitcode=9 --suppressions=valgrind.supp --leak-check=full \
    --show-leak-kinds=definite --errors-for-leak-kinds=definite";
const COLLECTIVES: &str = include_str!("../../c/collectives.c");
const GROUPS: &str = include_str!("../../c/groups.c");

/// Builds `./program` from C that may include the rig.
fn program(source: &str) -> Folder {
    let folder = installed();
    folder.write("rig.h", include_str!("../../c/rig.h"));
    folder.write("ranks.h", include_str!("../../c/ranks.h"));
    folder.write("valgrind.supp", &read("tests/valgrind.supp"));
    folder.write("program.c", source);
    folder.run(&format!("cc {STRICT} program.c $(pkg-config --cflags --libs laneway) -pthread -ldl -o program"));
    folder
}

/// The name and the parameters of each function in the header.
fn functions() -> Vec<(String, Vec<String>)> {
    let header = read("bindings/c/include/laneway.h").replace(",\n    ", ", ");
    let lines = header.lines().filter(|line| line.starts_with(char::is_lowercase) && !line.starts_with("typedef"));
    let function = |(start, parameters): (&str, &str)| {
        (start.rsplit([' ', '*']).next().unwrap().into(), parameters.split(", ").map(String::from).collect())
    };
    lines.filter_map(|line| line.strip_suffix(");")?.split_once('(')).map(function).collect()
}

#[test]
#[ignore = "needs a release build and pkg-config"]
fn the_first_program_runs_with_either_library() {
    let folder = installed();
    folder.write("hello.c", &quoted("docs/c.md", "A first program", "c"));
    assert_eq!(folder.run(&quoted("docs/c.md", "A first program", "sh")), "hello\nhello\n");
    assert_eq!(folder.run("rm -r \"$prefix\"; ./hello"), "hello\n", "the static build needs no file of the archive");
}

#[test]
#[ignore = "needs a release build, pkg-config, CMake, C++ and Fortran"]
fn the_examples_build_by_cmake_and_as_cxx_and_fortran() {
    let (folder, holds) = (installed(), "the region holds \"hello\"");
    assert_says(&folder.run(&quoted("docs/c.md", "CMake", "sh")), &["by eager mm/", holds]);
    assert_says(&folder.run("LANEWAY_TRANSPORTS=tcp build/pair_static; build/hello"), &["tcp/lo", holds, "tag 7"]);
    assert_eq!(folder.run(&quoted("docs/c.md", "Fortran", "sh")), "tag 7: 1.5 2.5 3.5\n");
    let as_cxx = format!(
        "c++ {STRICT} -Wpedantic -std=c++11 -include laneway_plugin.h -x c++ \"$prefix/share/laneway/examples/c/pair.c\" \
        $(pkg-config --cflags --libs laneway) -o pair; ./pair"
    );
    assert_says(&folder.run(&as_cxx), &[holds]);
}

#[test]
#[ignore = "needs a release build, pkg-config and valgrind"]
fn every_function_works_over_each_transport_and_leaks_nothing() {
    let source = include_str!("../../c/api.c");
    let tests = [source, include_str!("../../c/rig.h"), include_str!("../../c/logger.c")].concat();
    let tests = [&tests, include_str!("../../c/ranks.h"), GROUPS, COLLECTIVES].concat();
    for (name, _) in functions() {
        let calls = [format!("{name}("), format!("RUN({name},")];
        assert!(calls.iter().any(|call| tests.contains(call)), "nothing calls {name}");
        assert_says(&read("docs/c.md"), &[&format!("`{}`", name.trim_start_matches("laneway_"))]);
    }
    let folder = program(source);
    // Dropped beside the bundled plugins, it is found with no setting.
    folder.run(
        "cc -shared -fPIC $(pkg-config --cflags laneway) \"$prefix/share/laneway/examples/plugins/unix/unix.c\" \
        -o \"$(pkg-config --variable=plugindir laneway)/liblaneway_unix.so\"",
    );
    for (transport, tool) in [("mm", ""), ("tcp", ""), ("unix", VALGRIND)] {
        let output = folder.run(&format!("LANEWAY_TRANSPORTS={transport} {tool} ./program"));
        assert_says(&output, &[env!("CARGO_PKG_VERSION"), &format!(" {transport}/")]);
    }
}

#[test]
#[ignore = "needs a release build and pkg-config"]
fn every_collective_gives_its_values_on_host_and_device_memory() {
    let folder = program(COLLECTIVES);
    folder.run("./program; LANEWAY_TRANSPORTS=tcp LANEWAY_COLLECTIVE_ALGORITHM=ring ./program");
    let stand_in = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    std::fs::copy(stand_in, folder.path("libcuda.so.1")).unwrap();
    folder.run("ln -s libcuda.so.1 libcuda.so; LD_LIBRARY_PATH=$PWD:${LD_LIBRARY_PATH:-} ./program cuda");
}

#[test]
#[ignore = "needs a release build, pkg-config and valgrind"]
fn groups_form_fail_and_close_and_leak_nothing() {
    program(GROUPS).run(&format!("./program; LANEWAY_TRANSPORTS=tcp {VALGRIND} ./program"));
}

#[test]
#[ignore = "needs a release build, pkg-config and Fortran"]
fn the_manuals_collective_runs_and_fortran_passes_counts() {
    let folder = program(&quoted("docs/c.md", "Collectives", "c"));
    assert_eq!(folder.run("RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=7477 ./program"), "1 ranks\n");
    folder.write("counts.f90", include_str!("../../c/counts.f90"));
    let module = "\"$(pkg-config --variable=includedir laneway)/laneway.f90\"";
    let script = format!("gfortran {module} counts.f90 $(pkg-config --libs laneway) -o counts; ./counts");
    assert_eq!(folder.run(&script), " 1.5 2.5 0.0\n");
}

#[test]
#[ignore = "needs a release build and pkg-config"]
fn each_null_argument_is_an_error_that_names_it() {
    let name_of = |parameter: &str| parameter.rsplit([' ', '*']).next().unwrap().to_string();
    let sound = |parameter: &String| match parameter.as_str() {
        "laneway_worker *worker" => "near.worker",
        "laneway_context *context" => "near.context",
        "laneway_endpoint endpoint" => "near.peer",
        "laneway_group group" => "group",
        "size_t root" => "0",
        _ if parameter.ends_with("counts") => "&one",
        "laneway_region *region" => "region",
        "const laneway_remote *remote" => "remote",
        "const laneway_options *options" => "NULL",
        "const char *address" => "\"127.0.0.1:0\"",
        _ if parameter.contains(['*']) || parameter.ends_with("logger") || parameter.ends_with("handler") => {
            "(void *)zeros"
        }
        _ => "1",
    };
    let mut calls = Vec::new();
    for (function, parameters) in functions() {
        for (at, name) in parameters.iter().map(|parameter| name_of(parameter)).enumerate() {
            let mut arguments: Vec<_> = parameters.iter().map(sound).collect();
            let is_pointer = parameters[at].contains('*') || name == "logger" || name == "handler";
            if is_pointer && !["options", "outcome", "user"].contains(&name.as_str()) {
                arguments[at] = "NULL";
                calls.push(format!("INVALID({function}({}), \"`{name}` is null\");\n", arguments.join(", ")));
            }
        }
    }
    assert!(calls.len() > 100, "{calls:?}");
    program(&include_str!("../../c/nulls.c").replace("/* The calls */", &calls.concat())).run("./program");
}

#[test]
#[ignore = "needs a release build and pkg-config"]
fn the_logger_hears_the_log_and_a_panic_stays_inside() {
    let output = program(include_str!("../../c/logger.c")).run(
        "mkdir bad; touch bad/liblaneway_empty.so
        LANEWAY_PLUGIN_PATH=$PWD/bad ./program",
    );
    assert_says(&output, &["2 pid ", ": skipping the plugin empty", "4 pid ", ": connected by mm/"]);
}

#[test]
#[ignore = "needs a release build and pkg-config"]
fn a_host_may_unload_the_library_while_its_threads_are_inside_it() {
    let folder = installed();
    folder.write("unload.c", include_str!("../../c/unload.c"));
    folder.run(&format!("cc {STRICT} unload.c $(pkg-config --cflags laneway) -pthread -ldl -o unload"));
    for transport in ["self", "mm", "tcp"] {
        folder.run(&format!(
            "LANEWAY_TRANSPORTS={transport} ./unload \"$(pkg-config --variable=libdir laneway)/liblaneway.so\""
        ));
    }
}
