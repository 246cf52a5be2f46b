#!/usr/bin/env bash
# Installs the chart on a real kube-apiserver, as docs/kubernetes.md says to.
#   kubernetes.sh plain    lints every mode, and installs those that need no custom resource
#   kubernetes.sh meshes   installs the others. CRDS names a folder with the CRDs of Istio, Envoy Gateway and the Gateway API
# shellcheck source=wasm-tests/deployments/api-server.sh
source wasm-tests/deployments/api-server.sh

chart=envoy/helm/wholetrace runtime=wasm-tests/deployments/runtime-chart values=$scratch/values.yaml
helm_3=target/tools/helm-3
post_renderer=(--post-renderer-args nylorun --post-renderer-args "$values")

# The values that make the most objects.
full='
assemblers: {replicas: 3}
imagePullSecrets: [{name: registry}]
corsOrigins: [https://app.example.com]
config: {redact: {personal: [email]}}
runtime: {namespace: nylorun, captureContent: true}
journal: {bucket: {url: https://bucket.s3.example.com, region: eu-west-1}}
proxy: {ingress: {host: agents.example.com, className: nginx, tlsSecret: tls}}
envoyGateway: {host: agents.example.com}
monitoring: {dashboard: true}'

# use MODE [MORE]
use() {
  printf 'mode: %s\nimage: {repository: "registry.example.com:5000/wholetrace"}\n%s\n' "$1" "${2:-}" >"$values"
}

offer() {
  kubectl create --dry-run=server --validate=strict --warnings-as-errors --filename -
}

# offer_chart NAMESPACE [SED_SCRIPT]
offer_chart() {
  helm template wholetrace "$chart" --namespace "$1" --values "$values" | sed "${2:-}" | offer
}

# No controller makes pods here, and only a pod is ever refused under the standard.
offer_pods() {
  kubectl get deployments,statefulsets --namespace nylorun --output json | jq '.items[]
    | [.spec.volumeClaimTemplates[]?.metadata.name | {name: ., persistentVolumeClaim: {claimName: .}}] as $claims
    | {apiVersion: "v1", kind: "Pod", metadata: (.metadata | {name, namespace}), spec: (.spec.template.spec | .volumes += $claims)}
    | '"${1:-.}" | offer
}

token() {
  kubectl get secret wholetrace-token --namespace nylorun --output 'jsonpath={.data.WHOLETRACE_TOKEN}'
}

upgrade_runtime() {
  local upgrade=(upgrade nylorun "$runtime" --namespace nylorun --reuse-values)
  case $1 in
    proxy | envoy-gateway) helm "${upgrade[@]}" --values <(helm get notes wholetrace --namespace nylorun | tail -n +2) ;;
    *) HELM_PLUGINS=$PWD/envoy/helm helm "${upgrade[@]}" --post-renderer wholetrace "${post_renderer[@]}" ;;
  esac
  [[ $(kubectl get deployment nylorun-runtime --namespace nylorun --output yaml) == *OTEL_EXPORTER_OTLP_TRACES_ENDPOINT* ]]
}

check() {
  local mode=$1 first
  use "$mode" "$full"
  passes "$mode, with every option, is accepted" offer_chart "$([[ $mode == sidecar ]] && echo nylorun || echo tracing)"
  use "$mode"
  passes "$mode is accepted" offer_chart nylorun
  helm install nylorun "$runtime" --namespace nylorun --set ingress.enabled=true,ingress.host=agents.example.com >/dev/null
  passes "$mode is installed" helm install wholetrace "$chart" --namespace nylorun --values "$values"
  passes "the Runtime's release is upgraded for $mode" upgrade_runtime "$mode"
  passes "the pods of $mode meet the restricted standard" offer_pods
  first=$(token)
  passes "$mode is upgraded" helm upgrade wholetrace "$chart" --namespace nylorun --values "$values" --set config.sample.keep_slower_than=1m
  passes 'the token is kept' test "${first:?}" = "$(token)"
  [[ $mode != proxy ]] || refuses 'a pod that may escalate' PodSecurity offer_pods 'del(.spec.containers[0].securityContext)'
  helm uninstall nylorun wholetrace --namespace nylorun >/dev/null
}

under_helm_3() {
  "$helm_3" template nylorun "$runtime" --post-renderer envoy/helm/post-renderer/render.sh "$@" | grep wholetrace-install
}

lint() {
  local mode helm
  for mode in proxy istio-sidecars istio-waypoint envoy-gateway sidecar; do
    use "$mode"
    for helm in helm "$helm_3"; do
      passes "$mode passes ${helm##*/} lint" "$helm" lint --strict "$chart" --values "$values"
    done
  done
  passes 'the post-renderer runs under Helm 3' under_helm_3 "${post_renderer[@]}"
  refuses 'the post-renderer with no arguments' 'its values file' under_helm_3
  use sidecar 'runtime: {release: other}'
  refuses "a post-renderer that finds no Runtime" other-runtime under_helm_3 "${post_renderer[@]}"
  use sidecar 'runtime: {networkPolicy: other}'
  refuses "a post-renderer that finds no NetworkPolicy" 'no NetworkPolicy named other' under_helm_3 "${post_renderer[@]}"
}

check_plain() {
  lint
  check proxy
  refuses 'a misspelt field' 'unknown field' offer_chart nylorun s/minReadySeconds/minReadySecond/
  check sidecar
}

check_meshes() {
  local has_cors
  passes 'the CRDs are installed' kubectl create --filename "$CRDS"
  passes 'the CRDs are served' kubectl wait --for condition=established --timeout 120s crd --all
  # Only CORS needs this one.
  has_cors=$(kubectl get crd securitypolicies.gateway.envoyproxy.io --ignore-not-found --output name)
  check istio-sidecars
  check istio-waypoint
  if [[ ! $has_cors ]]; then
    echo 'NOT CHECKED by kube-apiserver: corsOrigins under envoy-gateway. CRDS lacks SecurityPolicy.'
    full=${full/corsOrigins:/#}
  fi
  check envoy-gateway
  refuses 'a misspelt field of a custom resource' 'unknown field' offer_chart nylorun s/hostKeys/hostKey/
  refuses 'a value that a CRD does not list' 'Unsupported value' offer_chart nylorun s/KeepUnchanged/Keep/
}

{
  start_api_server
  for namespace in nylorun tracing envoy-gateway-system; do restricted_namespace "$namespace"; done
} >/dev/null

"check_$1"
