# What `marcot --on kubernetes` needs in a namespace. docs/kubernetes.md shows how to name your image and remote.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [access.yaml, pods.yaml]
configMapGenerator:
  - name: marcot
    literals: ["remote=s3://marcot/history"]
    options: {disableNameSuffixHash: true}
