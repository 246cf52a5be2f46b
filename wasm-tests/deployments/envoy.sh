#!/usr/bin/env bash
# Validates Envoy configs, which loads their plugin config in the real module. tests/chart does so for Kubernetes.
# Nothing is started: these configs name outside hosts.
# shellcheck source=wasm-tests/deployments/common.sh
source wasm-tests/deployments/common.sh

secret=not-for-a-config-dump
keys=("GLASSRAY_API_KEY=$secret" "RUNTIME_API_KEY=$secret" "WHOLETRACE_TOKEN=$secret")

# validate ROLE NAME=VALUE...: the launcher on both Envoys, with no setting but these.
validate() {
  local role=$1 envoy
  for envoy in envoy-1.36 envoy-1.40; do
    env -i "PATH=$PATH" "HOME=$scratch" "${@:2}" "ENVOY=target/tools/$envoy" "WHOLETRACE_WASM=$WHOLETRACE_WASM" \
      envoy/start.sh "$role" -- --mode validate || return
  done
}

# Reads a container's role and then its settings, one to a line.
validate_container() {
  local arguments
  mapfile -t arguments
  validate "${arguments[@]}"
}

passes 'the sidecar with only a key' validate sidecar "${keys[0]}"
passes 'the sidecar with every setting' validate sidecar "${keys[@]}" \
  GLASSRAY_URL=http://localhost:5899/v1/traces GLASSRAY_ENCODING=json RUNTIME_URL=http://runtime RUNTIME_HOST=agents.example.com \
  WHOLETRACE_ADDRESS=:: WHOLETRACE_OTLP_ADDRESS=:: WHOLETRACE_PORT=1 WHOLETRACE_OTLP_PORT=2 WHOLETRACE_GRPC_PORT=3 \
  WHOLETRACE_ADMIN_PORT=4 WHOLETRACE_WORKERS=1 WHOLETRACE_ASSEMBLERS=a:2,b:2 \
  WHOLETRACE_CORS_ORIGINS=https://a.example.com,http://localhost:3000 'WHOLETRACE_ASSEMBLE={"settle": "1s"}' \
  WHOLETRACE_PROPAGATE=$'{"tags":\n {"glassray.flow": {"value": "it\'s {PORT} & #1"}}}'
bucket=(WHOLETRACE_BUCKET_URL=https://bucket.s3.example.com/a AWS_REGION=eu-west-1 "AWS_ACCESS_KEY_ID=$secret" "AWS_SECRET_ACCESS_KEY=$secret")
passes 'an assembler with a bucket' validate assembler "${keys[0]}" "${bucket[@]}" "AWS_SESSION_TOKEN=$secret"
passes 'a plain edge' validate edge WHOLETRACE_ASSEMBLERS=assemblers:4318

compose=$(env "${keys[@]}" docker-compose --file envoy/compose/compose.yaml config --format json)
config_dir=$(jq -er '.services.wholetrace.volumes[] | select(.target == "/etc/wholetrace") | .source' <<<"$compose")

# compose_settings DIRECTORY: with that in place of the one that is mounted for the config file.
compose_settings() {
  jq -r --arg directory "$1" '.services.wholetrace
    | .entrypoint[-1], (.environment | to_entries[] | "\(.key)=\(.value | sub("^/etc/wholetrace"; $directory))")' <<<"$compose"
}
passes 'Compose' validate_container < <(compose_settings "$config_dir")
echo 'sample: {rate: 2}' >"$scratch/wholetrace.yaml"
refuses "a mistake in Compose's config file" sample.rate validate_container < <(compose_settings "$scratch")

# get_compose_network NAME=VALUE...
get_compose_network() {
  env -i "PATH=$PATH" "${keys[@]}" "$@" docker-compose --file envoy/compose/compose.yaml config --format json | jq -r .networks.runtime.name
}
passes "Compose joins the default tenant's network" test "$(get_compose_network)" = nylorun-default
passes "Compose joins a named tenant's network" test "$(get_compose_network NYLORUN_TENANT=shop)" = nylorun-shop
passes "Compose joins a renamed project's network" test "$(get_compose_network NYLORUN_TENANT=shop NYLORUN_COMPOSE_PROJECT=ai)" = ai

# get_public_url NAME=VALUE...
get_public_url() {
  env -i "PATH=$PATH" "${keys[@]}" "$@" sh -c '. envoy/compose/runtime-env.sh && printenv NYLORUN_PUBLIC_URL'
}
passes "the Runtime's public URL names the proxy" test "$(get_public_url)" = http://localhost:8080
passes "the user's public URL is kept" test "$(get_public_url NYLORUN_PUBLIC_URL=https://a.example.com)" = https://a.example.com

passes 'the config for your own Envoy' env -i "${keys[@]}" target/tools/envoy-1.36 --mode validate \
  --config-yaml "$(sed "s|/opt/wholetrace/wholetrace.wasm|$WHOLETRACE_WASM|" envoy/minimal/envoy.yaml)"

printed=$(env "${keys[@]}" "${bucket[@]}" envoy/start.sh --print)
passes 'no key is in the bootstrap' test "$printed" = "${printed//$secret/}"
passes 'Envoy takes the printed bootstrap' env -i "${keys[@]}" "${bucket[@]}" target/tools/envoy-1.36 --mode validate --config-yaml "$printed"

refuses 'a misspelt plugin setting' assemble.setle validate sidecar "${keys[0]}" 'WHOLETRACE_ASSEMBLE={"setle": "1s"}'
refuses 'a missing key' GLASSRAY_API_KEY validate sidecar
refuses 'OTLP beyond loopback with no token' WHOLETRACE_TOKEN validate sidecar "${keys[0]}" WHOLETRACE_OTLP_ADDRESS=0.0.0.0
refuses 'an edge with no assemblers' WHOLETRACE_ASSEMBLERS validate edge
refuses 'a quote in a URL' GLASSRAY_URL validate sidecar "${keys[0]}" 'GLASSRAY_URL=https://localhost/"'
refuses 'a port out of range' WHOLETRACE_PORT validate sidecar "${keys[0]}" WHOLETRACE_PORT=65536
