# Entries that plainly report a failure, and that neither a known sign nor the clue `noise` claims.
# Beside a known fault most are its consequences, and so are a last resort.

- code: unknown
  summary: something failed that the doctor does not recognise
  fix: read the entries quoted here, and search the issues of the program that wrote them
  until: [started, node-ready]
  signs:
    # This event carries its own cause, so it is news even beside a known fault.
    - text: |
        Warning FailedCreatePodSandBox
      suspected: true
    - text: |
        Warning (Failed|InspectFailed|ImageGCFailed|ContainerGCFailed|SystemOOM|Evicted|ErrImage|NetworkNotReady|ProviderFailed|UnexpectedAdmissionError)
        (Failed to create pod sandbox|Failed create pod sandbox|OCI runtime create failed|Error response from daemon)
        (level=fatal|"level":"fatal"|[FATAL]|FATA[|panic: |fatal error: |Traceback \(most recent call last\))
      last-resort: true
      suspected: true
    - text: |
        (level=error|"level":"error"|"severity":"error"|[ERROR]|ERRO[|[emerg]|rpc error: code)
        (Error: |error: failed|Main process exited, code=|Segmentation fault|: segfault at)
        (Out of memory|connection refused|no route to host|i/o timeout|permission denied|no such file or directory|no space left on device|no servers could be reached)
        (failed \(add\)|failed \(delete\)|failed to setup network|failed to set up pod|Error adding network|netplugin failed)
        (failed to create shim|failed to create containerd|failed to start container|failed to start sandbox|failed to run Kubelet|failed to dial)
      klog-errors: true
      without: |
        (level=info|level=debug|level=warn|"level":"info"|"level":"debug"|"level":"warn|[INFO]|[WARN|INFO[|WARN[|status=0/SUCCESS|error: nil|error: null|error: none)
      unless: [pods-ready, nodes-ready]
      last-resort: true
      suspected: true
    - text: |
        (CrashLoopBackOff|ImagePullBackOff|ErrImagePull|CreateContainerError|CreateContainerConfigError|RunContainerError|Init:Error|Warning BackOff)
        (0/1 Error|0/2 Error|1/2 Error|OOMKilled|0/1 Evicted|StartError)
      last-resort: true
      suspected: true
      summary: a pod is failing, and this text does not say why
      fix: give the doctor the output of `kubectl describe pod POD` and `kubectl logs --previous POD`
