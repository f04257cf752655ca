# shellcheck shell=bash
# The tests of the Python module, for .ci/run.

TOOLS=${TESTBED_TOOLS:-/opt/testbed}
FOR_THE_WHEEL=$TOOLS/ranklaunch
MODULE_NEEDS=(cloudpickle==3.1.3 tqdm==4.70.2)

# The wheels that ours depends on, and a Jupyter kernel for PyTorch's Python. They are kept out of
# that Python's own packages, since the hosts of a job must be seen to need neither.
install_for_the_wheel() {
  local kernel=ipykernel==7.4.0 pip=("$TOOLS/torch/bin/python" -m pip -q --disable-pip-version-check)
  [[ $(cat "$FOR_THE_WHEEL/pins" 2>/dev/null) != "$kernel ${MODULE_NEEDS[*]}" ]] || return 0
  rm -rf "$FOR_THE_WHEEL"
  "${pip[@]}" download --dest "$FOR_THE_WHEEL/wheels" "${MODULE_NEEDS[@]}"
  "${pip[@]}" install --no-compile --root-user-action ignore --target "$FOR_THE_WHEEL/jupyter" "$kernel"
  echo "$kernel ${MODULE_NEEDS[*]}" >"$FOR_THE_WHEEL/pins"
}

step_python() {
  # This does nothing if the `build` step has run.
  cargo test --workspace --locked --no-run -q
  unprivileged "$PYTHON_TOOLS/bin/pytest" -q
}

# test_installed_module VENV: the real tests, on the cluster that `on_login` has booted.
test_installed_module() {
  echo "$FOR_THE_WHEEL/jupyter" >"$(echo "$1"/lib/python3.*/site-packages)/jupyter.pth"
  cd "$ROOT" || exit
  RANKLAUNCH_VENV=$1 "$PYTHON_TOOLS/bin/pytest" -q -m real --durations=0 --durations-min=1
}
