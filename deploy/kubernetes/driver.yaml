# The driver as a Job, which resumes if its pod is lost. Set the image and the store below, then:
#
#   kubectl create configmap tevol-sweep --from-file=sweep.toml --from-file=kubernetes.toml
#   kubectl create secret generic tevol-store --from-env-file=credentials.env
#   kubectl apply -f access.yaml -f driver.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: tevol-driver
spec:
  backoffLimit: 6  # for status 1, as after a storage fault, and 130, after SIGTERM: both resume
  podFailurePolicy:
    rules:
      # A drained or preempted node is no fault of the run's, and does not use up a try.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      # Bad input will not get better.
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
  template:
    spec:
      serviceAccountName: tevol-driver
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: driver
          image: tevol:0.2.0
          args: [tevol, run, /sweep/sweep.toml, "s3://bucket/sweep.zarr", --cluster, /sweep/kubernetes.toml]
          envFrom:
            - secretRef: {name: tevol-store}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: sweep, mountPath: /sweep, readOnly: true}
      volumes:
        - name: sweep
          configMap: {name: tevol-sweep}
