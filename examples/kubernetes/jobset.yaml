# The JobSet restarts nothing until its Job has given up, since stint recovers in place.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: gpt-set, namespace: training}
spec:
  failurePolicy: {maxRestarts: 3}
  replicatedJobs:
    - name: hosts
      template:
        spec:
          completionMode: Indexed
          completions: 9
          parallelism: 9
          backoffLimit: 100
          podFailurePolicy:
            rules:
              - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
              - {action: Ignore, onExitCodes: {operator: In, values: [85]}}  # Preempted, and saved.
          template:
            metadata:
              labels: {app.kubernetes.io/name: stint}
            spec:
              serviceAccountName: stint
              restartPolicy: Never
              terminationGracePeriodSeconds: 180  # For the last step and its save.
              securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
              containers:
                - name: trainer
                  image: stint:latest
                  command: [stint, run, --ranks=64, --processes=8, --expect=gpus=8]
                  args: [--, train_gpt_cuda, --device=cuda, --data=/shared/text.txt, --steps=100000]
                  env:
                    - {name: STINT_RUN_DIR, value: /shared/run}
                    - {name: STINT_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                    - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  securityContext:
                    allowPrivilegeEscalation: false
                    capabilities: {drop: [ALL]}
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: shared, persistentVolumeClaim: {claimName: shared}}
                - {name: shm, emptyDir: {medium: Memory}}
