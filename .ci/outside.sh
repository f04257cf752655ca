# shellcheck shell=bash
# The steps of .ci/run that use the project as a stranger does: from outside the checkout.

# The ranks of a job here: two on each of two hosts.
EXPECTED_RANKS='rank 0 of 4 on node0
rank 1 of 4 on node0
rank 2 of 4 on node1
rank 3 of 4 on node1'

# Prints the URL of a repository whose one commit is the working tree, whatever kind of clone
# that is in.
repository() {
  local repository=$WORK/repository
  if [[ ! -d $repository ]]; then
    git init -q -b main "$repository"
    git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
      tar -C "$ROOT" --null --ignore-failed-read -T - -c | tar -C "$repository" -x
    git -C "$repository" add -A
    git -C "$repository" -c user.name=ci -c user.email=ci@localhost commit -qm 'The working tree'
  fi
  echo "file://$repository"
}

# Runs a command on the login host of a two-node cluster with Slurm, which is booted on first use.
on_login() {
  if [[ ! -d $TESTBED_STATE ]]; then
    "$ROOT/fixtures/testbed" up 2 >&2
    "$ROOT/fixtures/testbed-slurm" up >&2
  fi
  (cd "$WORK" && timeout 120 "$ROOT/fixtures/testbed" on login "$@" </dev/null)
}

# Boots a cluster with Kubernetes, runs a function, and takes the cluster down, since it is never idle.
on_kubernetes() (
  trap '"$ROOT/fixtures/testbed" down' EXIT
  "$ROOT/fixtures/testbed" up 1
  "$ROOT/fixtures/testbed-kubernetes" up
  "$@"
)

# expect CODE LINES COMMAND...: on the cluster, the command prints these lines in any order, and
# exits with this code.
expect() {
  local expected_code=$1 expected=$2 output code=0
  shift 2
  output=$(on_login "$@") || code=$?
  ((code == expected_code)) || die "$1 exited with $code, after printing: $output"
  diff <(sort <<<"$expected") <(sort <<<"$output") || die "$1 printed the wrong lines"
  echo "$1: as expected"
}

profiles() {
  sed -n '/^\[profile\./,$p' "$ROOT/Cargo.toml"
}

# embed EXAMPLE PACKAGE...: builds examples/embed/EXAMPLE.rs as a new crate that has these packages
# as git dependencies, and stays in its folder.
embed() {
  local example=$1 url
  shift
  url=$(repository)
  cargo new -q --vcs none --name "embed-$example" "$WORK/embed-$example"
  cd "$WORK/embed-$example" || exit
  cp "$ROOT/examples/embed/$example.rs" src/main.rs
  # The versions and the profiles of the workspace, whose builds can then be used again.
  cp "$ROOT/Cargo.lock" .
  profiles >>Cargo.toml
  cargo add -q --git "$url" "$@"
}

build_embedded() {
  # This lints the crate as it compiles it. `cargo clippy` would go through the dependencies again.
  RUSTC_WORKSPACE_WRAPPER=clippy-driver cargo rustc -q -- -D warnings
  cp "$CARGO_TARGET_DIR/debug/${PWD##*/}" tool
}

check_dependencies() {
  local crates count heavy
  crates=$(cargo tree --edges normal,build --prefix none --format '{p}' | tail -n +2 | cut -d' ' -f1,2 | sort -u)
  count=$(wc -l <<<"$crates")
  echo "${PWD##*/} depends on $count crates: $(cut -d' ' -f1 <<<"$crates" | xargs)"
  ((count <= 40)) || die 'a runner may bring at most 40 crates'
  heavy='clap|argh|lexopt|anst|term|console|colou?r|indicatif|ratatui|tui'
  heavy+='|snow|crypto|cipher|digest|aead|aes|blake|sha[0-9]|chacha|25519|^ring |tls|ssl'
  ! grep -E "$heavy" <<<"$crates" || die 'a runner may bring no CLI, terminal or crypto library'
}

step_embed() {
  embed slurm launch-runner-slurm
  check_dependencies
  build_embedded
  expect 0 "$EXPECTED_RANKS" "$PWD/tool"

  embed ssh launch-runner-ssh
  check_dependencies
  build_embedded
  expect 0 "$EXPECTED_RANKS" "$PWD/tool" node0 node1

  embed exec launch-runner-exec
  check_dependencies
  build_embedded
  expect 0 "$EXPECTED_RANKS" "$PWD/tool" node0 node1

  embed kubernetes launch-runner-kubernetes
  check_dependencies
  cargo add -q tokio --features macros,rt
  build_embedded
  TESTBED_NAME=${TESTBED_NAME}k TESTBED_STATE=$WORK/kubernetes \
    on_kubernetes expect 0 "$EXPECTED_RANKS" "$PWD/tool" --image localhost/job:1

  embed supervised launch-runner-ssh launch-supervisor
  cargo add -q tokio --features rt
  build_embedded
  expect 7 '4 ranks run on node[0-1]
rank 3 wrote "out of memory\n"
node1 is at fault, with code 7' "$PWD/tool" node0 node1
}

# cargo would verify each package alone, and build the dependencies again for each set of features.
# Checking all the unpacked archives together shows the same: that each holds what it needs.
step_package() {
  local archive folder patches=
  rm -rf "$CARGO_TARGET_DIR/package"
  cargo package -q --workspace --locked --no-verify --allow-dirty
  mkdir "$WORK/packages"
  cd "$WORK/packages" || exit
  for archive in "$CARGO_TARGET_DIR"/package/*.crate; do tar -xmzf "$archive"; done
  for folder in launch-*; do
    ls "$folder"/{README.md,LICENSE-MIT,LICENSE-APACHE} >/dev/null
    patches+="${folder%-*} = { path = \"$folder\" }"$'\n'
  done
  printf '[workspace]\nresolver = "3"\nmembers = ["launch-*"]\n\n[patch.crates-io]\n%s\n' "$patches" >Cargo.toml
  profiles >>Cargo.toml
  cp "$ROOT/Cargo.lock" .
  cargo check --workspace
}

# run_installed LAUNCH: a job on two hosts whose ranks exchange data, over ssh and on Slurm.
run_installed() {
  local rank expected=()
  cp "$ROOT/examples/allreduce.py" "$WORK"
  for rank in 0 1 2 3; do expected+=("[node$((rank / 2)):$rank] rank $rank of 4: the sum is 10"); done
  expect 0 "$(printf '%s\n' "${expected[@]}")" "$1" --hosts node0:2,node1:2 allreduce.py
  expect 0 "$(printf '%s\n' "${expected[@]}")" "$1" --launcher slurm --num-nodes 2 --nproc-per-node 2 allreduce.py
}

# Installs $WORK/cargo/bin/launch, once.
install_from_git() {
  local url
  [[ ! -d $WORK/cargo ]] || return 0
  url=$(repository)
  # Or cargo would take a build of the checkout for that of the repository, and compile nothing.
  cargo clean -q --workspace --profile "${CI_PROFILE:-dev}"
  (cd "$WORK" && cargo install --locked --git "$url" --profile "${CI_PROFILE:-dev}" --root cargo launch-cli)
}

step_install() {
  install_from_git
  run_installed "$WORK/cargo/bin/launch"
}

# The README's commands for installing, as they are written there, in a new clone.
step_readme-install() {
  local commands
  # The backticks are Markdown's.
  # shellcheck disable=SC2016
  mapfile -t commands < <(grep -oP '`\K(cargo|pip) install [^`]*' README.md)
  ((${#commands[@]} == 2)) || die 'the README has one command for cargo and one for pip'
  git clone -q "$(repository)" "$WORK/clone"
  python3 -m venv "$WORK/from-pip"
  env -C "$WORK/clone" -u CARGO_TARGET_DIR CARGO_INSTALL_ROOT="$WORK/from-cargo" PATH="$WORK/from-pip/bin:$PATH" \
    bash -ec "$(printf '%s\n' "${commands[@]}")"
  rm -rf "$WORK/clone"
  run_installed "$WORK/from-cargo/bin/launch"
  run_installed "$WORK/from-pip/bin/launch"
}

# The examples of new backends, against a launch that knows nothing of them.
step_clush() {
  local lines example
  install_from_git
  lines=$(cat examples/runner-clush/src/*.rs | wc -l)
  echo "the clush backend has $lines lines"
  ((lines < 150)) || die 'the docs promise under 150'
  for example in simple clush; do
    cd "$ROOT/examples/runner-$example" || exit
    cp "$ROOT/Cargo.lock" .
    cargo clippy -q --all-targets -- -D warnings
    LAUNCH=$WORK/cargo/bin/launch cargo test --test '*' -- --include-ignored
  done
}

# Unoptimised, since that shares the build of the install step. CI_PROFILE=release builds the wheel
# that we ship, which takes minutes more.
step_wheel() {
  local launch=$WORK/venv/bin/launch headers
  "$PYTHON_TOOLS/bin/maturin" build --locked --strip --profile "${CI_PROFILE:-dev}" --out "$WORK/wheels"
  cd "$WORK" || exit
  "$TOOLS/torch/bin/python" -m venv --without-pip --system-site-packages venv
  "$PYTHON_TOOLS/bin/pip" --python venv/bin/python install -q --no-index --find-links "$FOR_THE_WHEEL/wheels" wheels/*.whl
  headers=$(readelf --wide --program-headers --dynamic --notes "$launch")
  [[ $headers != *INTERP* && $headers != *NEEDED* ]] || die "the wheel's binary is not static"
  # By which a host's copy is known to be the same as the head's.
  [[ $headers == *'Build ID'* ]] || die "the wheel's binary has no build id"
  run_installed "$launch"
  test_installed_module "$WORK/venv"
}
