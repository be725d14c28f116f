# See docs/deploy.md. ./load-keys uploads the keys, so no secret is stored in this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cofit
resources: [namespace.yaml, broker.yaml, agents.yaml]
configMapGenerator:
  - name: network
    files: [network.toml]
images:
  # Build the Dockerfile, push the image to a registry that the cluster can read, and set newName here.
  - {name: cofit, newName: registry.invalid/cofit, newTag: "0.1"}
