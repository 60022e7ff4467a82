# Replicas of `marcot --on kubernetes serve`, beside ../kubernetes. They need the Secret marcot-server with MARCOT_TOKEN.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
