apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  selector: {app.kubernetes.io/name: cofit, app.kubernetes.io/component: broker}
  ports:
    - {name: agents, port: 5570}
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: broker
spec:
  # A network has one broker. While it restarts, the agents continue with their last plan.
  replicas: 1
  selector:
    matchLabels: &labels {app.kubernetes.io/name: cofit, app.kubernetes.io/component: broker}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # Service link variables could be mistaken for cofit's own environment variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: broker
          image: cofit
          args: [broker, /network/network.toml, --stay, --bind, "tcp://0.0.0.0:5570", --host, "0.0.0.0"]
          env:
            - {name: COFIT_KEYS, value: /keys}
            - {name: COFIT_STATE, value: /state}
            - {name: COFIT_LOG_FORMAT, value: json}
            - name: COFIT_TOKEN
              valueFrom: {secretKeyRef: {name: broker, key: token}}
          ports:
            - {name: agents, containerPort: 5570}
            - {name: http, containerPort: 8080}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          # An httpGet probe cannot read the token from a Secret.
          livenessProbe:
            exec: {command: [cofit, status]}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: network, mountPath: /network, readOnly: true}
            - {name: key, mountPath: /keys/secret.key, subPath: secret.key, readOnly: true}
            # Mounted without subPath, so that allow-list updates propagate to the running broker.
            - {name: enrolled, mountPath: /keys/enrolled, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: network, configMap: {name: network}}
        - {name: key, secret: {secretName: broker, defaultMode: 0440}}
        - {name: enrolled, configMap: {name: enrolled}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
