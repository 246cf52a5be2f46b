#!/usr/bin/env bash
# Runs a test beside kube-apiserver and Envoy Gateway's controller, which listen on fixed ports and read fixed paths.
# So all of it has namespaces of its own, with no device but loopback, and ends with this script.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

if (($$ != 1)); then
  mkdir -p target/gateway-root
  exec unshare --map-root-user --net --mount --pid --kill-child wasm-tests/deployments/gateway.sh "$@"
fi

if [[ ${1:-} != --in-root ]]; then
  root=$PWD/target/gateway-root
  mount -t tmpfs none "$root"
  mkdir -p "$root"/{certs,sds,proc}
  for entry in /*; do
    if [[ -L $entry ]]; then
      cp --no-dereference "$entry" "$root"
    elif [[ -d $entry && ! -e $root$entry ]]; then
      mkdir "$root$entry"
      mount --rbind "$entry" "$root$entry"
    fi
  done
  mount -t proc none "$root/proc"
  mount -t tmpfs none "$root/var/lib"
  echo '127.0.0.1 localhost envoy-gateway.envoy-gateway-system.svc.cluster.local' >"$root/hosts"
  mount --bind "$root/hosts" "$root/etc/hosts"
  ip link set lo up
  # An EndpointSlice may not name a loopback address.
  ip address add 10.0.0.1/32 dev lo
  exec unshare --root "$root" "$PWD/wasm-tests/deployments/gateway.sh" --in-root "$@"
fi
shift

# shellcheck source=wasm-tests/deployments/api-server.sh
source wasm-tests/deployments/api-server.sh
unset {HTTP,HTTPS,ALL}_PROXY {http,https,all}_proxy

{
  start_api_server
  restricted_namespace nylorun
  restricted_namespace envoy-gateway-system
} >/dev/null
passes 'the CRDs are installed' kubectl create --recursive --filename "$(dirname "$(command -v envoy-gateway)")/crds/"
passes 'the CRDs are served' kubectl wait --for condition=established --timeout 120s crd --all
passes "the controller's certificates are made" envoy-gateway certgen --disable-topology-injector
for name in ca.crt tls.crt tls.key; do
  kubectl get secret envoy-gateway --namespace envoy-gateway-system --output json | jq -j ".data[\"$name\"] | @base64d" >"/certs/$name"
done

kubectl create --filename - >/dev/null <<'END'
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata: { name: eg }
spec: { controllerName: gateway.envoyproxy.io/gatewayclass-controller }
END
cat >"$scratch/controller.yaml" <<'END'
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyGateway
gateway: { controllerName: gateway.envoyproxy.io/gatewayclass-controller }
provider:
  type: Kubernetes
  kubernetes: { leaderElection: { disable: true }, proxyTopologyInjector: { disabled: true } }
END
envoy-gateway server --config-path "$scratch/controller.yaml" &>"$scratch/controller.log" &

"$@" || fail "the controller's last errors were:"$'\n'"$(grep -E 'error|panic' "$scratch/controller.log" | cut -c -400 | tail)"
