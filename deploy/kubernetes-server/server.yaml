apiVersion: v1
kind: ServiceAccount
metadata: {name: marcot-server}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: marcot-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: marcot}
subjects: [{kind: ServiceAccount, name: marcot-server}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: marcot-server}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: marcot, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: marcot, app.kubernetes.io/component: server}
    spec:
      serviceAccountName: marcot-server
      containers:
        - name: marcot
          image: marcot
          args: [--on, kubernetes, serve, --listen, "0.0.0.0:7717", --allow-host, marcot]
          envFrom: [{secretRef: {name: marcot-server}}, {secretRef: {name: marcot-s3, optional: true}}]
          ports: [{containerPort: 7717}]
          readinessProbe: {httpGet: {path: /health, port: 7717}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: home, mountPath: /var/lib/marcot}, {name: tmp, mountPath: /tmp}]
      volumes: [{name: home, emptyDir: {}}, {name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: marcot}
spec:
  selector: {app.kubernetes.io/name: marcot, app.kubernetes.io/component: server}
  ports: [{port: 7717}]
  # Holds, imported files and images are known to one replica only.
  sessionAffinity: ClientIP
