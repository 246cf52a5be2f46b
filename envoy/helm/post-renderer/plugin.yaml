# Helm 4 takes a post-renderer only as a plugin. Helm 3 takes the path of render.sh.
apiVersion: v1
type: postrenderer/v1
name: wholetrace
version: 0.3.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ${HELM_PLUGIN_DIR}/render.sh
