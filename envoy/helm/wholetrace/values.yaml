# See docs/kubernetes.md. docs/concepts.md defines edge, assembler and journal.

# Which proxy runs in front of the Runtime: proxy (the chart's own Envoys), istio-sidecars, istio-waypoint or envoy-gateway.
# With sidecar, the chart runs no pod of its own, and the post-renderer adds Envoy to the Runtime's.
mode: proxy

# Where you pushed the image that `./build.sh image` writes.
image:
  repository: ""
  # Empty: the chart's appVersion.
  tag: ""
# The Envoy that runs the module in the chart's own pods, and in the sidecar.
envoyImage: envoyproxy/envoy:v1.40.2
# As in a pod's spec: [{name: registry}]. Istio and Envoy Gateway fetch the module with the first.
imagePullSecrets: []

# Your Secret with GLASSRAY_API_KEY and RUNTIME_API_KEY. Running pods reload it when it changes.
keysSecret: wholetrace
# Your Secret with the WHOLETRACE_TOKEN that exporters present. Empty: the chart generates <release>-token, and keeps it.
# Pods read it only as they start.
tokenSecret: ""

glassray:
  url: https://app.glassray.ai

runtime:
  # The Runtime's Helm release.
  release: nylorun
  # Empty: this release's namespace.
  namespace: ""
  # The name of its Deployment and Service. Empty: <release>-runtime.
  name: ""
  # Its pod's NetworkPolicy, to which the post-renderer adds wholetrace's ports. Empty: <name>-worker. If it has none: none.
  networkPolicy: ""
  # The labels of its pod. Empty: those that its chart gives.
  podLabels: {}
  # The Host header that the Runtime is sent. It answers 421 to one that it does not list.
  host: localhost:4000
  # Fetch from the Runtime the turns whose exports were lost. If false, keysSecret needs no RUNTIME_API_KEY.
  backfill: true
  # Have the Runtime export messages, tool arguments and tool results. See docs/privacy.md.
  captureContent: false

# Any part of docs/configuration.md, such as {redact: {personal: [email]}}. Running pods reload it when it changes.
config: {}

# Origins that a browser may call the Runtime from.
corsOrigins: []

# The copy of each assembler's state, which outlives its pod. See docs/journal.md.
journal:
  # One volume for each assembler. This size is enough for any config.assemble.memory.
  volume:
    size: 2Gi
    # Empty: the cluster's default.
    storageClass: ""
  # With a URL, the journals are in this bucket, each under its pod's name, and there is no volume.
  bucket:
    url: ""
    region: ""
    # Your Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Empty: keysSecret.
    secret: ""

# Assemblers hold each trace until it is whole, and send it. The mode sidecar takes its resources from here.
assemblers:
  replicas: 1
  # These suit the default config.assemble.memory. For another, see docs/memory.md.
  resources:
    requests: { cpu: 100m, memory: 512Mi }
    limits: { cpu: "2", memory: 1536Mi }

# Edges run in front of the Runtime and hold no trace. They are the chart's own Envoys,
# the waypoint, the gateway, or Istio's sidecar.
edges:
  replicas: 2
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { cpu: "2", memory: 1Gi }

# For the chart's own pods.
nodeSelector: {}
tolerations: []
podAnnotations: {}

proxy:
  # How long a stopping edge continues to serve. A longer stream is closed, and its turn continues.
  stopDelaySeconds: 30
  # With a host, the chart creates an Ingress for the edges.
  ingress:
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {}

istio:
  clusterDomain: cluster.local

envoyGateway:
  className: eg
  # Where Envoy Gateway runs its proxies.
  namespace: envoy-gateway-system
  # The public name, and your Secret with its certificate.
  host: ""
  tlsSecret: wholetrace-tls
  service:
    type: LoadBalancer
    annotations: {}

# Pods in this release's namespace and the Runtime's may reach the OTLP ports. These lists of NetworkPolicy peers add to them.
networkPolicy:
  enabled: true
  exporters: []
  scrapers:
    - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }

monitoring:
  # PodMonitors and a PrometheusRule, which need the Prometheus Operator.
  podMonitors: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # Labels for those objects, such as the one that your Prometheus selects by.
  labels: {}
