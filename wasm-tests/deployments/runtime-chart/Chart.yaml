apiVersion: v2
name: runtime-stand-in
description: A stand-in for the Runtime's chart, with its names, labels, ports, NetworkPolicies and security context
version: 1.0.0
appVersion: 0.88.0-beta
