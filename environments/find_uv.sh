# Sourced by the install scripts. Sets $uv, and points it at Python 3.13, as the Makefile does.
uv=uv
if ! uv --version >/dev/null 2>&1; then
    uv=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools/bin/uv
fi
if [[ -z ${UV_PYTHON:-} ]] && prefix=$(pyenv prefix 3.13 2>/dev/null); then
    export UV_PYTHON=$prefix/bin/python3.13 # uv trips on pyenv's shims.
fi
unset VIRTUAL_ENV UV_PROJECT_ENVIRONMENT # Those are nibble's.
