//! Each way in which a plain fork would give a rank something that a cold start does not.

use std::path::Path;

use launch_fixtures::testbed::Python;

use super::Project;
use crate::site::Site;

struct Case {
    /// The library `lib`. It can import `inner`, which has `INNER`.
    library: &'static str,
    /// It follows `import base, observe, os, sys`.
    program: &'static str,
    /// What `-v` says.
    note: &'static str,
}

const fn case(library: &'static str, program: &'static str, note: &'static str) -> Case {
    Case { library, program, note }
}

const INNER: &str = "import os\nSETTING = os.environ.get('SETTING')\nFLAG = 0\ndef f(): return 1\n\
    _HIDDEN = 0\ndef configure(value):\n    global _HIDDEN\n    _HIDDEN = value";
const SHOW: &str = "import lib\nobserve.done(lib.X)";
const SHARED: &str = "imported once for all ranks: base, lib";

const VARIABLES: &[Case] = &[
    case("import os\nX = os.environ['RANK']", SHOW, "importing lib itself, since that reads RANK"),
    case("import os\nX = os.getenv('LAUNCH_ATTEMPT')", SHOW, "reads LAUNCH_ATTEMPT"),
    case("import os\nX = os.environb[b'LOCAL_RANK']", SHOW, "reads LOCAL_RANK"),
    case(
        "import ctypes\nget = ctypes.CDLL(None).getenv\nget.restype = ctypes.c_char_p\nX = get(b'RANK')",
        SHOW,
        "reads RANK from C code",
    ),
    case(
        "import os\nX = os.environ.copy()",
        "import lib\nobserve.done(lib.X['RANK'])",
        "keeps a copy of",
    ),
    case(
        "import os\nX = [int(v) for k, v in os.environ.items() if k == 'RANK']",
        SHOW,
        "reads RANK",
    ),
    case(
        "import os, subprocess\nsubprocess.run('true', env=dict(os.environ)); subprocess.run('true')\n\
         X = [v for k, v in os.environ.items() if k.startswith('LIB_')], 'RANK' in os.environ",
        SHOW,
        SHARED,
    ),
    case(
        "import os\nX = os.environ['WORLD_SIZE']\nos.environ['BY_LIB'] = '1'",
        "import lib\nobserve.done(lib.X, os.environ['BY_LIB'])",
        SHARED,
    ),
];

const EARLIER_CODE: &[Case] = &[
    case(
        "from inner import SETTING as X",
        "os.environ['SETTING'] = os.getenv('SETTING', '') + 'a'\nimport lib\nobserve.done(lib.X, os.environ['SETTING'])",
        SHARED,
    ),
    case(
        "from inner import SETTING as X",
        "os.environ['SETTING'] = os.environ['RANK']\nimport lib\nobserve.done(lib.X)",
        "lib is not imported early: it comes after the code at main.py:2",
    ),
    case(
        "X = 1",
        "from pathlib import Path\nsys.path.insert(0, str(Path(__file__).resolve().parent / 'vendor'))\n\
         import lib, inner\nobserve.done(inner.SETTING, sys.path[:3])",
        SHARED,
    ),
    case(
        "import inner\nX = inner.SETTING",
        "sys.path.insert(0, 'vendor')\nimport lib\nobserve.done(lib.X)",
        "imports inner, which is the user's own code",
    ),
    case(
        "import inner\nX = inner.FLAG",
        "import inner\ninner.FLAG = 1\nimport lib\nobserve.done(lib.X)",
        "it comes after the code at main.py:3",
    ),
    case(
        "import inner\nX = inner.FLAG",
        "import inner\ndef main(_):\n    inner.FLAG = 1\n    import lib\n    observe.done(lib.X)\nmain(0)",
        "it comes after a change to inner.FLAG",
    ),
    case(
        "from inner import SETTING as X",
        "def main(value):\n    os.environ.update({'SETTING': value})\n    import lib\n    observe.done(lib.X)\nmain('b')",
        "it comes after a change to SETTING",
    ),
    case(
        "X = 1",
        "def main():\n    try:\n        import absent\n    except ImportError:\n        pass\n    import lib\n    observe.done()\n\
         if __name__ == '__main__':\n    main()",
        SHARED,
    ),
    case(
        "import warnings\nwarnings.warn('hidden')\nwarnings.warn('old', DeprecationWarning, 2)\nprint('hello')\nX = 1",
        "import warnings\nwarnings.filterwarnings('ignore', 'hidden')\nimport lib\nobserve.done()",
        SHARED,
    ),
];

/// Statements whose effect on a later import is easy to get wrong.
const DOUBTFUL_CODE: &[Case] = &[
    case(
        "import inner\nX = inner._HIDDEN",
        "import inner\nold = inner.configure(1)\nimport lib\nobserve.done(lib.X)",
        "it comes after the code at main.py:3",
    ),
    case(
        "import inner\nX = inner._HIDDEN",
        "import inner\ndef get_logger():\n    inner.configure(1)\nlog = get_logger()\nimport lib\nobserve.done(lib.X)",
        "it comes after the code at main.py:5",
    ),
    case(
        "from inner import SETTING as X",
        "FLAG = 'own'\nfrom vendor.inner import *\nos.environ['SETTING'] = FLAG\nimport lib\nobserve.done(lib.X)",
        "it comes after the code at main.py:4",
    ),
    case(
        "from inner import SETTING as X",
        "try:\n    value = os.environ['ABSENT']\nexcept KeyError:\n    os.environ['SETTING'] = 'a'\nimport lib\nobserve.done(lib.X)",
        "it comes after a change to SETTING",
    ),
    case(
        "from inner import SETTING as X",
        "class Options:\n    os.environ['SETTING'] = 'a'\nimport lib\nobserve.done(lib.X)",
        SHARED,
    ),
    case(
        "import os\nos.environ['SETTING'] = 'library'",
        "import lib\nos.environ.setdefault('SETTING', 'program')\nimport inner\nobserve.done(inner.SETTING)",
        "changes SETTING, which the program uses",
    ),
    case(
        "import warnings\nwarnings.simplefilter('ignore', UserWarning)",
        "import warnings\nwarnings.simplefilter('error', UserWarning)\nimport lib\nwarnings.warn('x')\nobserve.done(warnings.filters)",
        SHARED,
    ),
    case(
        "import sys\nX = sys.path[1:]",
        "from pathlib import Path\nsys.path.append(sys.path[1])\nsys.path.insert(1, str(Path.cwd() / 'a'))\nsys.path += ['b', 'c']\n\
         import lib\nobserve.done(lib.X, sys.path)",
        SHARED,
    ),
    case(
        "X = 1",
        "import contextlib, logging\nassert sys.version_info > (3,)\nlog = logging.getLogger(__name__)\n\
         with contextlib.suppress(ImportError):\n    import absent\ntry:\n    import absent\nexcept ImportError:\n    print('absent')\n\
         import lib\nobserve.done()",
        "all ranks: base, lib\n",
    ),
    case("import sys\nsys.argv.append('added')", "import lib\nobserve.done(sys.argv)", SHARED),
];

const LAZY_IMPORTS: &[Case] = &[
    case(
        "import os\nos.environ['SETTING'] = 'a'",
        "def main(rank):\n    if rank == '0':\n        import lib\n    observe.done(os.getenv('SETTING'))\nmain(observe.RANK)",
        "sets a variable",
    ),
    case(
        "print('banner')",
        "def main(rank):\n    if rank == '0':\n        import lib\n    observe.done()\nmain(observe.RANK)",
        "prints something",
    ),
    case(
        "def use():\n    import inner",
        "import lib\nlib.use()\nobserve.done()",
        "base, lib, inner",
    ),
    case(
        "X = 1",
        "def main(_):\n    import lib\n    import inner\n    observe.done()\nmain(0)",
        "base, lib, inner",
    ),
    case(
        "def use():\n    import inner\n    return inner.SETTING",
        "import lib\nos.environ['SETTING'] = str(os.getpid() * 0)\nobserve.done(lib.use())",
        "importing inner itself, since that reads SETTING",
    ),
    case(
        "import random\nX = random.random()",
        "import random\ndef main(_):\n    random.seed(1)\n    import lib\n    observe.done(lib.X, random.random())\nmain(0)",
        "draws random numbers",
    ),
    case(
        "import inner\ninner.f = lambda: 2",
        "import inner\ndef main(first):\n    import lib\n    observe.done(first, inner.f())\nmain(inner.f())",
        "replaces inner.f",
    ),
];

const PROCESS_STATE: &[Case] = &[
    case(
        "from multiprocessing import current_process",
        "import lib\nobserve.done(observe.distinct('key', bytes(lib.current_process().authkey)))",
        SHARED,
    ),
    case(
        "import random\nOWN, FIXED = random.Random(), random.Random(5)",
        "import lib, random\nobserve.done(observe.distinct('own', lib.OWN.random()), lib.FIXED.random(),\n\
         observe.distinct('global', random.random()))",
        SHARED,
    ),
    case(
        "import random\nrandom.seed(3)",
        "import lib, random\nobserve.done(random.random())",
        SHARED,
    ),
    case(
        "import threading, time\nT = threading.Thread(target=time.sleep, args=(999,), daemon=True)\nT.start()",
        "import lib\nobserve.done(lib.T.is_alive())",
        "starts a thread",
    ),
    case("F = open(__file__)", "import lib\nobserve.done(lib.F.read(9))", "lib.py open"),
    case(
        "import os\nF = os.open('/dev/full', os.O_RDONLY)",
        "import lib\nobserve.done(os.read(lib.F, 1))",
        "opens the device /dev/full",
    ),
    case(
        "import mmap\nM = mmap.mmap(-1, 1)",
        "import lib\nlib.M[0] = int(observe.RANK)\nobserve.distinct('written', 0)\nobserve.done(lib.M[0])",
        "makes shared memory",
    ),
    case(
        "import os\nCHILD = os.spawnlp(os.P_NOWAIT, 'true', 'true')",
        "import lib\nobserve.done(os.waitpid(lib.CHILD, 0)[1])",
        "starts a process",
    ),
    case(
        "import tempfile\nD = tempfile.TemporaryDirectory(dir='.')",
        "import lib\nobserve.done(os.path.isdir(lib.D.name))",
        SHARED,
    ),
    case(
        "import atexit, os, tempfile\nD = tempfile.mkdtemp(dir='.')\natexit.register(os.rmdir, D)",
        "import lib\nobserve.done(os.path.isdir(lib.D))",
        "makes a temporary folder",
    ),
    case(
        "import threading",
        "import lib\nobserve.done(lib.threading.main_thread().native_id == os.getpid())",
        SHARED,
    ),
    case(
        "import os\nos.mkdir(f'lock{os.getpid()}')\ntry:\n    F = open(__file__)\n    [int(v) for k, v in os.environ.items() if k == 'RANK']\n\
         finally:\n    os.rmdir(f'lock{os.getpid()}')",
        "import glob, lib\nobserve.distinct('imported', 0)\nobserve.done(glob.glob('lock*'))",
        "importing lib itself",
    ),
];

const NUMERIC_LIBRARIES: &[Case] = &[
    case(
        "import os\nos.environ['OPENBLAS_NUM_THREADS'] = '2'\nimport numpy as np\n\
         OWN, FIXED = np.random.default_rng(), np.random.default_rng(2**100)\nA = np.ones((300, 300))\nA @ A",
        "import lib, numpy as np\nobserve.done(observe.distinct('own', lib.OWN.random()), lib.FIXED.random(),\n\
         observe.distinct('global', np.random.rand()), (lib.A @ lib.A).sum())",
        SHARED,
    ),
    case(
        "import numpy, torch\nnumpy.random.seed(1)\ntorch.manual_seed(2**60)",
        "import lib, numpy, torch\nobserve.done(numpy.random.rand(), torch.rand(1))",
        SHARED,
    ),
];

fn check(cases: &[Case], python: &Path) {
    for Case { library, program, note } in cases {
        let project = Project::at(Site::here(), python.into());
        project.library("lib", library);
        project.library("inner", INNER);
        project.write("vendor/inner.py", "SETTING = FLAG = 'vendored'");
        // The observer reads variables as it is imported, which is harmless code to come before.
        project.write("main.py", &format!("import base, observe, os, sys\n{program}"));
        let warm = project.compare("main.py").says(note);
        assert_eq!(project.imports_of("base"), 1, "{program}\n{warm}");
    }
}

pub fn check_all(python: &Path) {
    for cases in [VARIABLES, EARLIER_CODE, DOUBTFUL_CODE, LAZY_IMPORTS, PROCESS_STATE] {
        check(cases, python);
    }
}

#[test]
fn each_rank_reads_its_own_variables() {
    check(VARIABLES, "/usr/bin/python3".as_ref());
}

#[test]
fn code_before_an_import_still_comes_before_it() {
    check(EARLIER_CODE, "/usr/bin/python3".as_ref());
}

#[test]
fn the_list_of_imports_ends_where_the_effect_of_a_statement_is_in_doubt() {
    check(DOUBTFUL_CODE, "/usr/bin/python3".as_ref());
}

#[test]
fn the_statement_that_leaves_nothing_to_import_is_named() {
    let project = Project::new();
    project.write("main.py", "import os\nos.umask(0)\nwhile os.sep == 1: pass\n__import__('base')");
    project
        .run("--warm main.py")
        .success()
        .says("no installed library before the code at main.py:2");
}

#[test]
fn a_lazy_import_that_waits_for_the_program_is_left_to_it() {
    let project = Project::new();
    project
        .library("waits", "import os, time\nwhile not os.path.exists('ready'): time.sleep(0.01)");
    project.library("lib", "def use():\n    import waits");
    project.write("main.py", "import lib, os\nopen('ready', 'w')\nlib.use()\nos.remove('ready')");
    let run = || launch_fixtures::run(&mut project.launch("-v --warm main.py")).success();
    run();
    run().says("importing waits itself, since that waits for something");
}

#[test]
fn lazy_imports_are_made_early_only_where_that_changes_nothing() {
    check(LAZY_IMPORTS, "/usr/bin/python3".as_ref());
}

#[test]
fn ranks_share_no_random_numbers_threads_or_files() {
    check(PROCESS_STATE, "/usr/bin/python3".as_ref());
}

#[test]
#[ignore = "needs PyTorch"]
fn numpy_and_torch_keep_the_seeds_that_a_library_sets_and_no_others() {
    check(NUMERIC_LIBRARIES, &Python::Torch.path());
}

#[test]
fn a_file_that_hides_a_standard_module_is_still_found() {
    let project = Project::new();
    project.write("socket.py", "OWN = 1");
    project.write("main.py", "import base, observe, socket\nobserve.done(socket.OWN)");
    project.compare("main.py").says("hides the standard module socket");
}

#[test]
fn the_installations_own_start_up_hook_runs_once() {
    let project = Project::new();
    project.library("sitecustomize", "print('customised')");
    project.write(
        "main.py",
        "import base, observe, sys\nobserve.done(sys.modules['sitecustomize'].__file__)",
    );
    project.compare("--hang-timeout 10m main.py").says("all ranks: base");
}

#[test]
fn ranks_whose_arguments_differ_each_get_their_own() {
    let project = Project::new();
    project.library("lib", "import sys\nNAME = sys.argv[0]\nimport base\nX = sys.argv[1:]");
    project.write("main.py", "import lib, sys\nprint(lib.X, sys.argv, open('/proc/self/cmdline').read().split('\\0')[2:])");
    let mut command = project.site.bare("deepspeed --warm --num_gpus 2 main.py");
    let outcome =
        launch_fixtures::run(command.env("PYTHONPATH", project.site.path("venv/site-packages")));
    let line = |rank| {
        format!(
            "['--local_rank={rank}'] ['main.py', '--local_rank={rank}'] ['main.py', '--local_rank={rank}', '']"
        )
    };
    assert_eq!(outcome.success().sorted_lines(), [line(0), line(1)]);
    assert_eq!(project.imports_of("base"), 1);
}
