#!/bin/sh
# Installs the build, builds the example against that installation alone, and trains through the
# installed daemon. Usage: package_test.sh SOURCE_DIR BUILD_DIR
set -eu

work=$(mktemp -d)
daemon=
trap '[ -z "$daemon" ] || kill "$daemon"; rm -rf "$work"' EXIT

cmake --install "$2" --prefix "$work/prefix"
cmake -S "$1/examples/cpp" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build "$work/build"

address="unix-abstract:$work"
mkfifo "$work/ready"
"$work/prefix/bin/zerod" --listen "$address" --no-state-dir >"$work/ready" &
daemon=$!
read -r _ <"$work/ready"
"$work/build/linear_regression" "$address" | tee "$work/output"
grep -qx 'weights 2.00 -3.00 0.50 1.00' "$work/output"
"$work/prefix/bin/zeroctl" --address "$address" status | grep -x 'No jobs.'
