# Footage, reference and results. With object storage, leave this out, and the `data` volumes too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
