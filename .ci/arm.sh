# shellcheck shell=bash
# The step of .ci/run that builds launch for Linux on Arm, and runs local jobs with it under qemu.

ARM=aarch64-unknown-linux-gnu

# Runs a command for which the kernel hands Arm executables to qemu. launch starts its own file as
# the agent, so `qemu-aarch64 launch` would not be enough. The rule exists only in a new user
# namespace. A kernel before 6.7 cannot keep it apart, and refuses the mount.
with_qemu() {
  # These are the first 20 bytes of an ELF file for AArch64. The mask leaves out its ABI and type.
  local magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
  local mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
  # shellcheck disable=SC2016 # The inner shell expands these.
  unshare --map-root-user --mount bash -ec '
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    printf %s "$0" >/proc/sys/fs/binfmt_misc/register
    exec "$@"' ":aarch64:M::$magic:$mask:$(command -v qemu-aarch64):" "$@"
}

# run_on_arm LAUNCH: one job that succeeds, and one that fails, restarts and fails again.
run_on_arm() {
  local output code=0
  export XDG_STATE_HOME=$WORK/state
  output=$(with_qemu timeout 120 "$1" --nproc-per-node 4 examples/allreduce.py)
  echo "$output"
  diff <(printf 'rank %d of 4: the sum is 10\n' 0 1 2 3) <(cut -d' ' -f2- <<<"$output" | sort)

  # shellcheck disable=SC2016 # Each rank expands these.
  output=$(with_qemu timeout 120 "$1" --nproc-per-node 2 --max-restarts 1 \
    sh -c '[ "$RANK" = 0 ] || exit $((7 + LAUNCH_ATTEMPT)); exec sleep 100' 2>&1) || code=$?
  echo "$output"
  ((code == 8)) || die "the failing job exited with $code, and not with its second attempt's 8"
  grep -q '^error: rank 1 on .* exited with code 8' <<<"$output" || die 'rank 1 was not blamed'
}

# The binary is static, like the wheel's, but not optimised.
step_arm() {
  local packages=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)
  if ! dpkg -s "${packages[@]}" &>/dev/null; then
    apt-get update -qq
    # qemu-user recommends a package that would register qemu for the whole machine.
    apt-get install -qqy --no-install-recommends "${packages[@]}"
  fi
  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    with_rust "rust=1.94.0 rust-std-$ARM=1.94.0" \
    rustc -p launch-cli --bin launch --locked --target "$ARM" -- -C target-feature=+crt-static
  run_on_arm "$CARGO_TARGET_DIR/other-rust/$ARM/debug/launch"
}
