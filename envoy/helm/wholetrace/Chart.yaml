apiVersion: v2
name: wholetrace
description: Gives Glassray each turn of the Nylorun Runtime as one whole trace
version: 0.3.0
appVersion: 0.3.0
# For native sidecars, and a preStop hook that sleeps.
kubeVersion: ">=1.30.0-0"
