# A sandbox's Pod, for each backend. marcot adds the arguments, the token, and the resources that the sandbox names.
# Delete a template to forbid its backend.
apiVersion: v1
kind: PodTemplate
metadata: {name: marcot-vm}
template:
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    # To stop the sandbox and push its last node.
    terminationGracePeriodSeconds: 90
    nodeSelector: {kubernetes.io/arch: amd64}
    containers:
      - name: marcot
        image: marcot
        env: [{name: MARCOT_BACKEND, value: vm}]
        envFrom: [{secretRef: {name: marcot-s3, optional: true}}]
        resources:
          requests: {cpu: 100m}
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          # The default profiles forbid the namespaces in which marcot confines QEMU, under a filter of its own.
          seccompProfile: {type: Unconfined}
          appArmorProfile: {type: Unconfined}
        volumeMounts: [{name: home, mountPath: /var/lib/marcot}, {name: tmp, mountPath: /tmp}]
    volumes: [{name: home, emptyDir: {}}, {name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: PodTemplate
metadata: {name: marcot-namespace}
template:
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: 90
    containers:
      - name: marcot
        image: marcot
        envFrom: [{secretRef: {name: marcot-s3, optional: true}}]
        resources:
          requests: {cpu: 50m, memory: 128Mi}
        securityContext:
          # The image's `start` makes two mounts as root, and gives up root, SYS_ADMIN and SETPCAP before marcot runs.
          runAsUser: 0
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [SYS_ADMIN, SETPCAP, SETUID, SETGID]}
          # The default profiles forbid the guest's namespaces and mounts. The guest has a filter of marcot's.
          seccompProfile: {type: Unconfined}
          appArmorProfile: {type: Unconfined}
        volumeMounts: [{name: home, mountPath: /var/lib/marcot}, {name: tmp, mountPath: /tmp}]
    volumes: [{name: home, emptyDir: {}}, {name: tmp, emptyDir: {}}]
