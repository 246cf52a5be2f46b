# The real chart has these, with these defaults.
extraEnv: { runtime: [] }
ingress: { enabled: false, host: "" }
publicUrl: ""

# As the first version of the real chart, 0.52: no extraEnv, no NetworkPolicy on the gateway, and runAsNonRoot with no uid.
older: false
