# The pod name is the agent name: agent-0, agent-1 and so on. Neighbours connect to the pod's IP address.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels {app.kubernetes.io/name: cofit, app.kubernetes.io/component: agent}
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
        - name: agent
          image: cofit
          args: [agent, --name, $(NAME), --config, /network/network.toml, --bind, "tcp://0.0.0.0:5571"]
          env:
            - name: NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: COFIT_BROKER, value: "tcp://broker:5570"}
            - {name: COFIT_KEYS, value: /keys}
            - {name: COFIT_STATE, value: /state}
            - {name: COFIT_LOG_FORMAT, value: json}
          ports:
            - {name: peers, containerPort: 5571}
          # The port opens once the broker has admitted the agent.
          startupProbe:
            tcpSocket: {port: peers}
            periodSeconds: 2
            failureThreshold: 300
          # An agent touches this file every 1.5 network.deadline while its event loop runs, even without a broker.
          livenessProbe:
            exec: {command: [sh, -c, "find /state/agents/*/alive -newermt '60 seconds ago' | grep -q ."]}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: network, mountPath: /network, readOnly: true}
            # subPathExpr mounts only this pod's secret key.
            - {name: keys, mountPath: /keys/secret.key, subPathExpr: $(NAME), readOnly: true}
            - {name: keys, mountPath: /keys/broker.pub, subPath: broker.pub, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: network, configMap: {name: network}}
        - {name: keys, secret: {secretName: agents, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 5Gi}}
