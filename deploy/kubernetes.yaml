# One replica: a second server on the same state would be refused. The volume must be a block
# device, since SQLite's log does not work over NFS.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedserve
spec:
  replicas: 1
  serviceName: fedserve
  selector:
    matchLabels: { app: fedserve }
  template:
    metadata:
      labels: { app: fedserve }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # else each start opens the keys to the group
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # Off loopback the server needs a certificate and a site. Put in your host's and site's names.
        - name: first-start
          image: fedserve
          command: [sh, -ec]
          args:
            - |
              [ -f state/access/ca.key ] || fedserve certify fl.example.org
              [ -f state/access/members.json ] || fedserve enrol site-a --out outbox
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: config, mountPath: /etc/fedserve, readOnly: true }
            - { name: state, mountPath: /var/lib/fedserve }
            - { name: tmp, mountPath: /tmp }
      containers:
        - name: fedserve
          image: fedserve
          securityContext: *confined
          volumeMounts: *mounts
          ports:
            - { name: grpc, containerPort: 7040 }
            - { name: http, containerPort: 7041 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
          resources:
            requests: { cpu: "2", memory: 2Gi }
      volumes:
        - { name: config, configMap: { name: fedserve } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: fedserve
spec:
  clusterIP: None
  selector: { app: fedserve }
  ports:
    - { name: http, port: 7041 }
---
# It must pass TCP through, since the server itself ends TLS.
apiVersion: v1
kind: Service
metadata:
  name: fedserve-sites
spec:
  type: LoadBalancer
  selector: { app: fedserve }
  ports:
    - { name: grpc, port: 7040 }
