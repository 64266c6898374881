# shellcheck shell=bash
# Runs the arguments of the script that sources this as a command in a throwaway QEMU guest. That script defines
# `prepare_guest`, which runs there first, and calls `require`, `use_image` and `run_guest`.
#
# The guest is emulated (no KVM, no root needed) and has no network device. It sees the host's files, but only writes
# under the working directory reach the host. The command runs as the guest's root, with the caller's environment and
# an empty standard input. /static holds busybox's programs for the guest's processor.
#
# Exit status: the command's; 124 on timeout; 125 if the guest could not run it.
set -euo pipefail

name=${0##*/} command=("$@")
die() { echo "$name: $*" >&2; exit 125; }
(($#)) || die "usage: $name COMMAND [ARGS...]"

cache=${XDG_CACHE_HOME:-$HOME/.cache}/$name
mkdir -p "$cache"
job=$(mktemp -d "$cache/job.XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$job"' EXIT

# require PACKAGE...
require() {
    local package missing=
    for package in busybox-static "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=" $package"
    done
    [[ -z $missing ]] || die "missing packages: apt-get install --no-install-recommends$missing"
}

# Unpacks a kernel, busybox and bash. Apt gets lists of its own, since the host need not know the architecture.
download() {
    local package apt=(-o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State::Lists=$job" -o Dir::State::Status=/dev/null -o "Dir::Cache=$job")
    apt-get -qq "${apt[@]}" update || die "cannot get Debian's lists for $1"
    package=$(apt-cache "${apt[@]}" depends "$2" | awk '/Depends: linux-image/ { print $2 }') || true
    [[ -n $package ]] || die "$2 is no metapackage of a kernel for $1"
    (cd "$job" && apt-get -qq "${apt[@]}" download "$package" busybox-static bash-static) ||
        die "cannot download $package"
    printf '%s\0' "$job"/*.deb | xargs -0 -I{} dpkg -x {} "$job/deb"
}

# Copies a module into the initramfs and lists it after its dependencies.
add_module() {
    local source target=$job/initramfs/$1.ko dependency
    source=$(find "$job/deb" -name "${1//[-_]/[-_]}.ko*")
    [[ -n $source && ! -e $target ]] || return 0 # Built in, or already added.
    if [[ $source == *.xz ]]; then busybox xzcat "$source"; else cat "$source"; fi >"$target"
    for dependency in $(sed -zn 's/^depends=//p' "$target" | tr ',\0' '  '); do
        add_module "${dependency//-/_}"
    done
    echo "/$1.ko" >>"$job/initramfs/modules"
}

# use_image ARCHITECTURE KERNEL MODULE...: builds the kernel's initramfs, unless it has been built in the same way.
use_image() {
    local module
    image=$cache/$2-$(cat "${BASH_SOURCE[0]}" - <<<"$*" | sha256sum | cut -c1-12)
    [[ ! -d $image ]] || return 0
    echo "$name: building the guest from $2" >&2
    download "$1" "$2" >&2
    mkdir -p "$job"/image "$job"/initramfs/{bin,dev,proc,host,scratch,guest,job}
    for module in virtio_pci virtio_console 9pnet_virtio 9p overlay "${@:3}"; do add_module "$module"; done
    find "$job/deb" -type f \( -path '*/bin/busybox' -o -path '*/bin/bash-static' \) -exec cp {} "$job/initramfs/bin" \;
    install /dev/stdin "$job/initramfs/init" <<'INIT'
#!/bin/busybox sh
set -e
/bin/busybox --install /bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in $(cat /modules); do insmod "$module"; done
share() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }

# The host's root, read-only, under a layer of memory that takes the writes.
share host /host ro,cache=loose
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /guest
mount -t sysfs sys /guest/sys
mount --bind /dev /guest/dev
mkdir /dev/shm
mount -t tmpfs shm /guest/dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
mkdir /guest/static
mount --bind /bin /guest/static
share job /job cache=none
share cwd "/guest$(cat /job/cwd)" cache=mmap

# The PID namespace ends whatever the command leaves behind, closing the pipes.
mkfifo /out /err
cat /out >"$(echo /dev/vport*p1)" &
cat /err >"$(echo /dev/vport*p2)" &
unshare -pf chroot /guest /static/bash-static -c "$(cat /job/script)" </dev/null >/out 2>/err 3>/job/status || true
wait
sync
poweroff -f
INIT
    (cd "$job/initramfs" && find . | busybox cpio -o -H newc 2>/dev/null) >"$job/image/initramfs"
    cp "$job"/deb/boot/vmlinuz-* "$job/image/kernel"
    mv -T "$job/image" "$image" 2>/dev/null || [[ -d $image ]] # A parallel run may win.
}

# run_guest SECONDS KERNEL_OPTIONS QEMU [ARGS...]
run_guest() {
    local status=0
    # What the guest runs. Descriptor 3 carries the exit status back.
    pwd -P >"$job/cwd"
    {
        declare -f prepare_guest
        echo 'set -e; /static/mount -t proc proc /proc; prepare_guest; set +e'
        export -p
        printf 'cd %q && (exec -- %s) 3>&-; echo $? >&3\n' "$PWD" "${command[*]@Q}"
    } >"$job/script"

    mkfifo "$job/out" "$job/err"
    cat "$job/out" &
    cat "$job/err" >&2 &
    share() { echo "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap"; }
    timeout --foreground -k 5 "$1" "${@:3}" \
        -accel tcg -nodefaults -nic none -display none -no-reboot -serial "file:$job/console" \
        -kernel "$image/kernel" -initrd "$image/initramfs" \
        -append "quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check $2" \
        -virtfs "$(share host /),readonly=on" -virtfs "$(share cwd "$PWD")" -virtfs "$(share job "$job")" \
        -device virtio-serial \
        -chardev "file,id=out,path=$job/out" -device virtserialport,chardev=out,nr=1 \
        -chardev "file,id=err,path=$job/err" -device virtserialport,chardev=err,nr=2 \
        </dev/null 2>>"$job/qemu" &
    wait $! || status=$?

    if [[ -s $job/status ]]; then
        wait # For the last of the output.
        exit "$(<"$job/status")"
    fi
    tail -qn 60 "$job/qemu" "$job/console" >&2 2>/dev/null || true
    ((status == 124)) || die "the guest stopped before the command finished"
    echo "$name: timed out after $1 s" >&2
    exit 124
}
