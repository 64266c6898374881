//! From a git URL by cargo and by pip, and as cargo's packages.

use std::sync::LazyLock;

use laneway_install_tests::{Folder, assert_says, checkout, quoted, read};

use crate::with_client;

/// What cargo keeps between these tests, and between runs.
const KEPT: &str = env!("CARGO_TARGET_TMPDIR");

/// A repository with one commit, which is the working tree.
pub static URL: LazyLock<String> = LazyLock::new(|| {
    let (tree, repository) = (checkout(""), format!("{KEPT}/laneway.git"));
    Folder::default().run(&format!(
        "rm -rf {repository:?}; git init -q --bare --initial-branch=main {repository:?}
        export GIT_DIR={repository:?} GIT_WORK_TREE={tree:?} GIT_CONFIG_GLOBAL=/dev/null
        export GIT_{{AUTHOR,COMMITTER}}_{{NAME=test,EMAIL=test@example.org,DATE=2000-01-01T00:00:00Z}}
        git add --all; git commit -q -m Snapshot"
    ));
    format!("file://{repository}")
});

/// Where every build here keeps its parts. It starts with the other projects' crates that the workspace has built,
/// which cargo takes wherever the version, the features and the profile are the same. This project's own are built
/// anew in each run, since cargo would take those of another commit's checkout for fresh.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    let build = format!("{KEPT}/build");
    Folder::default().run(&format!(
        "if [[ -d {build:?} ]]; then rm -rf {build:?}/debug/.fingerprint/laneway*; exit; fi
        mkdir -p {build:?}/debug; cd {KEPT:?}/../debug
        cp --archive .fingerprint build {build:?}/debug
        find deps -name 'lib*-*' -not -name 'liblaneway*' -exec cp --link --parents -t {build:?}/debug {{}} +"
    ));
    build
});

/// A folder whose builds are quick: unoptimised, and sharing what they have in common.
pub fn building() -> Folder {
    Folder::default().with(&format!(
        "export CARGO_BUILD_BUILD_DIR={:?} CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
        export CARGO_INSTALL_ROOT=$PWD PATH=$PWD/bin:$PATH
        cargo() {{ if [[ $1 == install ]]; then command cargo \"$@\" --debug; else command cargo \"$@\"; fi; }}",
        *BUILD
    ))
}

/// The commands under a heading, for this repository.
pub fn steps(page: &str, heading: &str) -> String {
    quoted(page, heading, "sh").replace("URL", &format!("{:?}", *URL))
}

#[test]
#[ignore = "needs git and the registry, and builds for a minute"]
fn cargo_install_gives_a_working_command() {
    let folder = building();
    assert_says(&folder.run(&steps("docs/install.md", "The command alone")), &["mm/memory", "tcp/lo"]);
    assert_says(&folder.run("bin/laneway conform tcp --case frames"), &["tcp   built in", "passes"]);

    let client = with_client(folder);
    assert_says(&client.run("laneway run ./client"), &["bin/libucp-laneway has read its configuration"]);
    // The command's own link of each layer must be the same to a client as the archive's.
    for (file, name) in [("libucp-laneway", "libucp.so.0"), ("libucc-laneway", "libucc.so.1")] {
        let listed = client.run(&format!(
            "objdump --private-headers bin/{file} | sed -n 's/^ *SONAME */is named /p'
            LC_ALL=C nm --dynamic --defined-only --just-symbols bin/{file}"
        ));
        let recorded = read("tests/install/frozen/recorded/symbols.txt");
        let recorded: Vec<_> = recorded.lines().filter_map(|line| line.strip_prefix(&format!("{name}: "))).collect();
        assert_eq!(listed.lines().collect::<Vec<_>>(), recorded);
    }
}

#[test]
#[ignore = "needs git, the registries and Python, and builds for a minute"]
fn pip_builds_the_command_and_the_package() {
    let folder = with_client(building()).with("export TOOLS_ARCHIVE_OPTIONS='--native --debug'");
    folder.run("python3 -m venv .");
    folder.run(&steps("docs/python.md", "Installing"));
    let client = folder.run("python -c 'import laneway, os; laneway.enable(); os.system(\"./client\")'");
    assert_says(&client, &["bin/libucp-laneway has read its configuration"]);
}

#[test]
#[ignore = "needs git and the registry, and builds for a minute"]
fn a_new_crate_runs_the_example_of_the_readme_with_nothing_of_the_command() {
    let folder = building();
    folder.run(&steps("docs/install.md", "In a Rust program"));
    folder.write("hello/src/main.rs", &quoted("README.md", "Laneway", "rust"));
    // Alone in its folder, it has no plugin's file to find.
    folder.run("cd hello; cargo build; cp target/debug/hello ../alone; ../alone");
    let tree = folder.run("cd hello; cargo tree --quiet --prefix none");
    let crates: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(crates.contains(&"laneway-core"), "{tree}");
    for only_the_commands in ["laneway-cli", "laneway-conformance", "anyhow", "clap", "tracing-subscriber"] {
        assert!(!crates.contains(&only_the_commands), "{only_the_commands} is among:\n{tree}");
    }
}

#[test]
#[ignore = "needs git and the registry, and builds for a minute"]
fn every_published_crate_builds_from_its_package() {
    // Cargo would verify each package by a build of its own. The command needs them all, so one build does.
    let built = building().run(&format!(
        r#"git clone -q {:?} laneway; cd laneway
        names=$(git ls-files '*Cargo.toml' | xargs grep -L '^publish = false' | xargs grep -h -m 1 '^name' | cut -d '"' -f 2)
        cargo package --quiet --locked --no-verify $(printf -- '--package %s ' $names)
        cd ..; cat laneway/target/package/*.crate | tar --extract --gzip --ignore-zeros --touch; rm -rf laneway
        cd laneway-cli-{version}; echo '[patch.crates-io]' >>Cargo.toml
        for name in $names; do
            echo "published $name"
            [[ $name == laneway-cli ]] || echo "$name.path = '../$name-{version}'" >>Cargo.toml
        done
        cargo build"#,
        *URL,
        version = env!("CARGO_PKG_VERSION"),
    ));
    assert_says(&built, &["published laneway\n", "published laneway-collectives\n"]);
    for name in built.lines().filter_map(|line| line.strip_prefix("published ")) {
        assert_says(&built, &[&format!("Compiling {name} v")]);
    }
}
