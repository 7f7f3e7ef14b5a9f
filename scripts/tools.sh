# shellcheck shell=bash
# What the scripts share. Source it from the repository's root.

venv=$PWD/target/tools/venv
export PATH=$venv/bin:$PATH
export AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_REGION=us-east-1
unset AWS_PROFILE AWS_SESSION_TOKEN

# For Cargo's --config. The simulation saves far more time than this takes to compile.
export OPTIMISED=profile.dev.package.sqs-drainer.opt-level=2

step() {
  local began=$SECONDS status=0
  echo "== $*" >&2
  "$@" || status=$?
  echo "   $((SECONDS - began)) s, exit $status: $1 ${2:-}" >&2
  return $status
}

# pip_install NAME LIST ARG...: leaves a copy of LIST as NAME, and is skipped while that still matches.
pip_install() {
  cmp -s "$2" "$venv/$1" && return
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  # Bash would otherwise go on using the system's python3.
  hash -r
  step pip install --quiet --disable-pip-version-check "${@:3}" || return
  cp "$2" "$venv/$1"
}

install_tools() {
  pip_install requirements.txt scripts/requirements.txt --requirement scripts/requirements.txt
}

# Only the named one of scripts/requirements.txt.
install_tool() {
  cmp -s scripts/requirements.txt "$venv/requirements.txt" && return
  pip_install "$1.txt" scripts/requirements.txt --constraint scripts/requirements.txt "$1"
}

install_python_tools() {
  install_tools
  pip_install infra-requirements.txt infra/requirements.txt --requirement infra/requirements.txt
}

install_node_tools() {
  cmp -s infra/package-lock.json infra/node_modules/.installed && return
  step npm ci --prefix infra --ignore-scripts --no-audit --no-fund --loglevel error || return
  cp infra/package-lock.json infra/node_modules/.installed
}

install_tofu() {
  local prefix=$PWD/target/tools/tofu packages=(opentofu=1.11.5 terraform-provider-aws=6.46.0)
  [[ -f $prefix/.installed && $(<"$prefix/.installed") == "${packages[*]}" ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "error: micromamba is not installed, and OpenTofu and its AWS provider come from conda-forge" >&2
    return 2
  fi
  rm -rf "$prefix"
  step micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "${packages[@]}" || return
  # The package files the provider where Terraform looks for it.
  mv "$prefix"/plugins/registry.{terraform.io,opentofu.org}
  echo "${packages[*]}" >"$prefix/.installed"
}
