# shellcheck shell=bash
# A real kube-apiserver on loopback, with no controller and no kubelet.
# shellcheck source=wasm-tests/deployments/common.sh
source wasm-tests/deployments/common.sh

find_free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start_api_server() {
  local port token=$RANDOM$RANDOM$RANDOM$RANDOM
  port=$(find_free_port)
  openssl genrsa -out "$scratch/accounts.key" 2048 2>/dev/null
  echo "$token,admin,admin,system:masters" >"$scratch/tokens.csv"
  # etcd takes a socket's name in the form host:port, and makes it in its working directory.
  env -C "$scratch" ETCD_UNSUPPORTED_ARCH=arm64 etcd --data-dir etcd --listen-peer-urls unix://peer:0 \
    --listen-client-urls unix://client:0 --advertise-client-urls unix://client:0 &>"$scratch/etcd.log" &
  env -C "$scratch" kube-apiserver --etcd-servers unix://client:0 --cert-dir certs \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$port" --endpoint-reconciler-type none \
    --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer https://localhost \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --token-auth-file tokens.csv --authorization-mode RBAC &>"$scratch/api.log" &

  kubectl config set-cluster local --server "https://127.0.0.1:$port"
  kubectl config set clusters.local.certificate-authority "$scratch/certs/apiserver.crt"
  kubectl config set-credentials admin --token "$token"
  kubectl config set-context local --cluster local --user admin
  kubectl config use-context local
  for _ in {1..120}; do
    kubectl get --raw /readyz 2>/dev/null && return
    sleep 1
  done
  fail "kube-apiserver did not start: $(tail "$scratch/etcd.log" "$scratch/api.log")"
}

# It refuses a pod that falls short of the restricted standard, and warns of a workload whose pods would.
restricted_namespace() {
  kubectl create namespace "$1"
  kubectl label namespace "$1" pod-security.kubernetes.io/{enforce,warn}=restricted
  kubectl create serviceaccount default --namespace "$1"
}
