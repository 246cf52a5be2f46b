# The smallest Envoy config that works, with the journal. See docs/deploying.md.
#
#   wholetrace install /opt/wholetrace
#   wholetrace store /var/lib/wholetrace &
#   GLASSRAY_API_KEY=... envoy --config-path envoy.yaml
#
# It has no `admin` section. Any web page can post to an admin port, even on loopback, and make Envoy log your keys.
# If you add one, give it a `pipe` address. `wholetrace run --print` shows a guarded port in front of that.
static_resources:
  listeners:
    # The Runtime and your apps export here, and wholetrace refuses web pages. Beyond loopback, set receive.token_env.
    - name: otlp
      address: { socket_address: { address: 127.0.0.1, port_value: 4318 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: otlp
                route_config: {}
                http_filters:
                  - &wholetrace
                    name: envoy.filters.http.wasm
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                      config:
                        failure_policy: FAIL_RELOAD
                        vm_config:
                          vm_id: wholetrace
                          code: { local: { filename: /opt/wholetrace/wholetrace.wasm } }
                          environment_variables: { host_env_keys: [GLASSRAY_API_KEY] }
                        configuration:
                          "@type": type.googleapis.com/google.protobuf.StringValue
                          value: |
                            {
                              "ingest": { "cluster": "glassray", "url": "https://app.glassray.ai", "api_key_env": "GLASSRAY_API_KEY" },
                              "journal": { "cluster": "journal", "url": "http://journal" }
                            }
                  # Keeps the router from responding while wholetrace reads a body. The size does not limit an export.
                  - name: envoy.filters.http.buffer
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.buffer.v3.Buffer
                      max_request_bytes: 32768
                  - &router
                    name: envoy.filters.http.router
                    typed_config: { "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router }

    # In your own config, this is the listener that you already have in front of the Runtime.
    - name: public
      address: { socket_address: { address: 127.0.0.1, port_value: 8080 } }
      # Lets wholetrace set `traceresponse` from the first request on. Leave it out if the listener has a tracer.
      metadata: { filter_metadata: { wholetrace: { envoy_tracer: false } } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                normalize_path: true
                # An A2A call may be idle for 5 minutes.
                stream_idle_timeout: 600s
                http_filters: [*wholetrace, *router]
                route_config:
                  virtual_hosts:
                    - name: runtime
                      domains: ["*"]
                      routes:
                        # A stream lasts as long as its turn, and the Runtime answers 421 to a Host that it does not list.
                        - match: { prefix: /v1/ }
                          route: { cluster: runtime, timeout: 0s, host_rewrite_literal: "localhost:4000" }

  clusters:
    - name: glassray
      type: LOGICAL_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: glassray
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: app.glassray.ai, port_value: 443 } } } }] }]
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          sni: app.glassray.ai
          common_tls_context:
            tls_params: { tls_maximum_protocol_version: TLSv1_3 }
            validation_context:
              trusted_ca: { filename: /etc/ssl/certs/ca-certificates.crt }
              match_typed_subject_alt_names: [{ san_type: DNS, matcher: { exact: app.glassray.ai } }]

    - name: journal
      load_assignment:
        cluster_name: journal
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { pipe: { path: /var/lib/wholetrace/run/store.sock } } } }] }]

    - name: runtime
      load_assignment:
        cluster_name: runtime
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 4000 } } } }] }]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          # Node closes an idle connection after about 5 s; a request that races with that would fail.
          common_http_protocol_options: { idle_timeout: 4s }
