# All that a client does. Bind users to it with `kubectl create rolebinding`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: marcot}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [marcot], verbs: [get]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [marcot-vm, marcot-namespace], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, get, list, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  # A WebSocket's upgrade is a GET, for which newer clusters ask `create` too.
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
# Clients outside the cluster come through the kubelet, which no policy binds.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: marcot-sandboxes}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: marcot, app.kubernetes.io/component: sandbox}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: marcot, app.kubernetes.io/component: server}
      ports: [{port: 7717}]
