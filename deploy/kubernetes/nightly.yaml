apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 82800
      # A second try resumes. The waits between tries add up to more than the lease of a writer that was killed.
      backoffLimit: 5
      podFailurePolicy:
        rules:
          # Status 1 says that some items, cameras or notifications failed and the rest are done.
          - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
      template:
        spec:
          restartPolicy: Never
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
            - name: client
              image: dask-sbc
              command: [dask-sbc-nightly]
              env:
                - {name: DASK_SCHEDULER_ADDRESS, value: "tls://scheduler:8786"}
                - {name: SBC_SOURCES, value: /data/footage}
                - {name: SBC_REFERENCE, value: /data/references}
                - {name: SBC_RESULTS, value: /data/results}
                - {name: SBC_KEEP, value: 30d}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              envFrom:
                - secretRef: {name: object-storage, optional: true}
                - secretRef: {name: notify, optional: true}
              volumeMounts:
                - {name: tls, mountPath: /etc/dask-sbc/tls, readOnly: true}
                - {name: tmp, mountPath: /tmp}
                - {name: data, mountPath: /data}
          volumes:
            - {name: tls, secret: {secretName: tls-client, defaultMode: 288}} # 0440
            - {name: tmp, emptyDir: {}}
            - {name: data, persistentVolumeClaim: {claimName: data}}
