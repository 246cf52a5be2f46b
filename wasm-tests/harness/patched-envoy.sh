#!/bin/sh
# The program's ENVOY in a test that changes the bootstrap: real Envoy, with the test's bootstrap as its input.
exec "$REAL_ENVOY" "$@" <"$PATCHED_BOOTSTRAP"
