apiVersion: v1
kind: Namespace
metadata:
  name: cofit
  labels:
    pod-security.kubernetes.io/enforce: restricted
