apiVersion: batch/v1
kind: Job
metadata:
  name: trainers
spec:
  # Change it at any time. Without `completions`, the Job ends when its pods have.
  parallelism: 3
  # A pod that starts while a daemon is away fails. The count is over the whole Job.
  backoffLimit: 100
  # A pod that is preempted or evicted is replaced, and does not count as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels:
        # The daemons' NetworkPolicy asks for it.
        zerod-client: "true"
    spec:
      restartPolicy: Never
      # As process 1, Python would ignore SIGTERM.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7461
        runAsGroup: 7461
        fsGroup: 7461
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: zerod-trainer
          command: [python, /opt/zerod/elastic_trainer.py]
          args: ["2000"]
          env:
            - {name: ZEROD_ADDRESS, value: "zerod-0.zerod.zerod.svc:7460"}
            - {name: ZEROD_JOB, value: demo}
            - {name: ZEROD_TOKEN_FILE, value: /etc/zerod/token}
            - {name: ZEROD_TLS_CA, value: /etc/zerod/ca.crt}
            - {name: ZEROD_TLS_NAME, value: zerod}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/zerod, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: secrets
          secret: {secretName: zerod-user-demo, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
        # The default 64 MiB is too little for a loader's workers, and for NCCL.
        - name: shm
          emptyDir: {medium: Memory}
