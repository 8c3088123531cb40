apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 4
  strategy: {type: Recreate} # all workers need one version
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: dask-sbc
          # The limit is below the container's, so that Dask acts before the kernel does.
          command: [dask, worker, "tls://scheduler:8786", --nthreads, "1", --memory-limit, 2GiB]
          args: [--no-dashboard, --dashboard-address, "127.0.0.1:0"]
          resources:
            requests: {cpu: "1", memory: 2560Mi}
            limits: {memory: 2560Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - secretRef: {name: object-storage, optional: true}
          volumeMounts:
            - {name: tls, mountPath: /etc/dask-sbc/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data}
      volumes:
        - {name: tls, secret: {secretName: tls-worker, defaultMode: 288}} # 0440
        - {name: tmp, emptyDir: {}}
        - {name: data, persistentVolumeClaim: {claimName: data}}
