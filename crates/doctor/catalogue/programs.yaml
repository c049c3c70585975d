# Programs that cannot be executed.

- code: cni-binary-missing-loader
  sees: "`fork/exec /opt/cni/bin/NAME: no such file or directory`, though the file is there"
  cause: the plugin is linked dynamically, and the host lacks the loader that it names, as musl and NixOS hosts do
  summary: the plugin {path} exists, but the loader that it needs does not
  fix: install a static build of the plugin; `berth doctor --binary {path}` names the missing loader
  until: [sandbox-made]
  signs:
    - text: |
        fork/exec {path:path}: no such file or directory
      with: |
        fork/exec ...cni...: no such file
        (netplugin failed|plugin type=|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni)
    - text: |
        {path:path}: (cannot execute: required file not found|not found)
        {path:path} exists, but its (ELF |)interpreter
      with: |
        /cni/bin/{plugin}(: cannot execute|: not found| exists)

- code: wrong-architecture-plugin
  sees: "`fork/exec /opt/cni/bin/NAME: exec format error`"
  cause: the plugin was built for another CPU, or its file is damaged
  summary: the plugin {path} is not built for this node's CPU
  fix: install the build for the CPU that `uname -m` prints; `berth doctor --binary {path}` names both
  until: [sandbox-made]
  signs:
    - text: |
        fork/exec {path:path}: exec format error
      with: |
        fork/exec ...cni...: exec format
        (netplugin failed|plugin type=|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni)
    - text: |
        {path:path}: (cannot execute binary file|exec format error)
        {path:path} is built for ... but this machine is
      with: |
        /cni/bin/{plugin}(: cannot execute|: exec format| is built)
    - text: |
        (netplugin failed|plugin type=|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni)...exec format error
      summary: a network plugin is not built for this node's CPU

- code: libc-too-old
  sees: "``version `GLIBC_2.NN' not found``"
  cause: the program was built on a system with a newer C or C++ library
  summary: "{program|a program} needs GLIBC_{version}, which {library|the installed library} is too old to have"
  fix: use a static build, or one made on a system as old as this one; or move to a newer base image or host
  details: |
    required by {program}\)
    {library:path}: version
  signs:
    - text: |
        version `GLIBC_{version:number}' not found
        needs GLIBC_{version:number}, but
    - text: |
        version `(GLIBCXX|CXXABI|GLIBC_ABI|GCC)_{version}' not found
      summary: "{program|a program} needs a newer {library|C++ library}, with the version {version}"

- code: missing-library
  sees: "`error while loading shared libraries`, or only `exit status 127` from a helper"
  cause: a shared library that the program needs is not installed where the loader looks
  summary: "{program|a program} needs the library {library}, which the loader cannot find"
  fix: install the package that provides {library|the library} where the program runs, or use a static build
  check: berth doctor --binary {program}
  suspects: a command that is not on the PATH, or a missing loader (missing-loader), since both also exit with 127
  details: |
    {program}: error while loading shared
    needed by {program}\)
    (launch|exec|run|running|execute|start) {program:path}
  signs:
    - text: |
        error while loading shared libraries: {library}: cannot open shared object file
        Error loading shared library {library}: No such file
        {library}: cannot open shared object file: No such file
        needs {library}, which the loader cannot find
      without: |
        (dlerror|Could not load dynamic library|LD_PRELOAD|object file: Permission denied)
    - text: |
        {library} => not found
      with: |
        .so(.{version:number}|) => not found
    - text: |
        error while loading shared libraries
        Error relocating {program}: {symbol}: symbol not found
        {program}: symbol lookup error: ... undefined symbol
      without: |
        object file: Permission denied
      summary: "{program|a program} cannot load its shared libraries"
    - text: |
        (exit status|exited with status|exited with code|exit code|exit code:|exitCode=|exitCode:|status=) 127
      without: |
        (command not found|executable file not found|: not found|127.0.0.)
      unless: [shell-not-found, loader-error]
      suspected: true
      summary: "{program|a program} exited with 127, as one does that lacks a shared library"

- code: missing-loader
  sees: "`exec /app: no such file or directory`, or a shell's `not found`, of a file that exists"
  cause: the ELF interpreter or `#!` program that the file names is absent, or its `#!` line ends in a carriage return
  summary: "{path|the entry point} exists, but the loader or `#!` program that it names does not"
  fix: use a static build or a base image with the C library that it was built for, and save scripts with Unix line endings; `berth doctor --binary {path} --root DIR` says which
  check: berth doctor --binary {path}
  suspects: the file itself is not there
  signs:
    - text: |
        exec {path:path}: no such file or directory
      without: |
        (fork/exec|libexec/|/exec/|stat /|stat ./)
    - text: |
        exec user process caused(:|) "no such file or directory"
        exec container process \(missing dynamic library?\) `{path:path}`
        {path}: cannot execute: required file not found
        {path} exists, but its (ELF |)interpreter
        Could not open '/lib...ld-...': No such file or directory
        failed to open elf at /lib...ld-
        the #! line of {path} ends in a carriage return
      without: |
        /cni/bin/{plugin}(: cannot execute| exists)
    - text: |
        {path}: {interpreter:path}(^M|): bad (ELF |)interpreter
        env: (can't execute |)'{interpreter}': No such file or directory
      without: |
        (.env|_env|-env|/env/):
      summary: the interpreter {interpreter} of {path|a script} is absent, or its `#!` line ends in a carriage return
    - text: |
        {path:path}: not found
      with: |
        (sh|sh: {line:number}|line {line:number}|exec): (./|/){file}: not found
      without: |
        /cni/bin/
      suspected: true
      confirmed-by: [file-listed]
      summary: the shell cannot run {path}; if it exists, its loader or `#!` program does not
    - text: |
        (sh|sh: {line:number}|line {line:number}|exec): {path}: (not found|No such file or directory)
      without: |
        /cni/bin/
      given: [file-listed]
      last-resort: true
      suspected: true
      summary: the shell cannot run {path}; if it exists, its loader or `#!` program does not
    - text: |
        fork/exec {path:path}: no such file or directory
      without: |
        (cni|netplugin failed|plugin type=|network for sandbox)
      suspected: true
      confirmed-by: [file-listed]
      summary: "{path} cannot be executed; if it exists, its loader or `#!` program does not"

- code: wrong-architecture-image
  sees: "`exec format error` as a container starts, or `no match for platform` at the pull"
  cause: the image is built for another CPU; a script with no `#!` line gives the same error
  summary: "{path|the image} is not built for this node's CPU"
  fix: use a multi-architecture tag, or build the image with `--platform` for the node's CPU; if the entry point is a script, give it a `#!` line
  details: |
    exec (container process |){path:path}: exec format error
    {path}: cannot execute binary file
  signs:
    - text: |
        (exec format error|cannot execute binary file)
        no match for platform in manifest
        no matching manifest for {platform} in the manifest list
        no image found in (manifest list|image index) for architecture
        image's platform ... does not match the detected host platform
        the image is not built for
        is not built for this node's CPU
      without: |
        fork/exec ...cni...: exec format
        /cni/bin/{plugin}(: cannot execute|: exec format)
        (netplugin failed|plugin type=|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni)
        (modprobe|insmod|could not insert)
