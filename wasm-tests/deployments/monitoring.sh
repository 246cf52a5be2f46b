#!/usr/bin/env bash
# The alerts and the dashboard. tests/shipped/monitoring.rs checks their metric names against a real scrape.
# shellcheck source=wasm-tests/deployments/common.sh
source wasm-tests/deployments/common.sh

# promtool reads queries only as rules.
dashboard_parses() {
  jq '{groups: [{name: "dashboard", rules: [.panels[].targets[].expr | {record: "panel", expr: sub("\\$__rate_interval"; "5m")}]}]}' \
    >"$scratch/dashboard.yaml"
  promtool check rules "$scratch/dashboard.yaml"
}

passes 'the alerts parse' promtool check rules envoy/monitoring/alerts.yaml
passes 'the alerts fire when they should' promtool test rules wasm-tests/deployments/alerts.test.yaml
passes "the dashboard's queries parse" dashboard_parses <envoy/monitoring/dashboard.json
refuses 'a broken query' 'parse error' dashboard_parses < <(sed 's/sum(rate/sum((rate/' envoy/monitoring/dashboard.json)
