# shellcheck shell=bash
# The step of .ci/run that compares each library's public API with that of the last release.

SEMVER_CHECKS_VERSION=0.51.0

# Optimising it would take longer than it saves. Its own debug profile optimises its dependencies.
install_semver_checks() {
  [[ $(cargo semver-checks --version 2>/dev/null) != *" $SEMVER_CHECKS_VERSION" ]] || return 0
  CARGO_PROFILE_DEV_DEBUG=0 nice -n 15 \
    cargo install --locked --debug --config 'profile.dev.package."*".opt-level=0' \
    --target-dir "$WORK/semver-checks" "cargo-semver-checks@$SEMVER_CHECKS_VERSION"
}

# describe_api SOURCE OUTPUT: writes rustdoc's JSON for each library of a workspace into a new folder.
# cargo-semver-checks would do that one crate at a time, and compile the dependencies again for each.
describe_api() {
  local rustdoc=$WORK/rustdoc-json
  # The format is unstable. Set for all of cargo, the variable would rebuild the dependencies.
  printf '%s\n' '#!/bin/sh' 'RUSTC_BOOTSTRAP=1 exec rustdoc "$@"' >"$rustdoc"
  chmod +x "$rustdoc"
  rm -rf "$CARGO_TARGET_DIR/doc"
  (cd "$1" && RUSTDOC=$rustdoc \
    RUSTDOCFLAGS='-Zunstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow' \
    cargo doc -q --workspace --lib --no-deps --locked)
  mkdir "$2"
  mv "$CARGO_TARGET_DIR"/doc/launch_*.json "$2"
}

# Until the version is raised, our crates have the same names and versions in both trees. Cargo then
# takes one tree's build for the other's.
forget_own_crates() {
  cargo clean -q --workspace --profile dev
}

step_semver() {
  local released status=0
  describe_api "$ROOT" "$WORK/api-today"

  mkdir "$WORK/released"
  git archive "$(cat fixtures/released/commit)" | tar -C "$WORK/released" -x
  trap forget_own_crates EXIT
  forget_own_crates
  describe_api "$WORK/released" "$WORK/api-released"

  for released in "$WORK"/api-released/*.json; do
    echo "${released##*/}"
    # A minor release may add to the API, and may break nothing. The version numbers are not consulted.
    cargo semver-checks --release-type minor \
      --baseline-rustdoc "$released" --current-rustdoc "$WORK/api-today/${released##*/}" || status=1
  done
  return $status
}
