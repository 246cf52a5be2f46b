//! The tests that need more than Envoy. `./build.sh test envoy` leaves them out, and each module
//! here is run by the part of the same name in `scripts/test.sh`, which installs what it needs.

mod browser;
mod bucket;
mod collector;
mod release;
mod sdks;
mod upgrade;
