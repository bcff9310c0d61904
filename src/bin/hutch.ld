/* The layout of the release binary. build.rs decides where this applies. */
SECTIONS {
  /* A launch runs these, although the patterns below would take them for rare. */
  .text.often : {
    *(.text.*RawVec* .text.*starts_with* .text.*ends_with* .text.*3Vec*7reserve*)
    *(.text.*insertion_sort_shift_left* .text.*drop_in_place*toolchain* .text.*Filter7shipped*)
  }
} INSERT AFTER .text;

SECTIONS {
  /* A release build aborts on a panic, so the unwind tables of std and libc are never read. */
  /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) }

  /* The kernel maps code 64 KiB at a time, in a fault that a launch can feel, and maps it again
     after a fork. Code that a plain launch never runs is kept out of the way of code that it does.
     A pattern that is wrong or stale costs time and nothing else. */
  .text.rare : {
    *(.text.*toml* .text.*serde* .text.*winnow* .text.*zmij* .text.*strsim* .text.*punycode*)
    *(.text.*gimli* .text.*addr2line* .text.*backtrace* .text.*miniz* .text.*demangle*)
    *(.text.*adler* .text.*object4read* .text.*panic* .text.*Debug* .text.*flt2dec*)
    *(.text.*dec2flt* .text.*5float* .text.*4sort* .text.*btree* .text.*unicode* .text.*4core3net*)
    *(.text.*6survey* .text.*8packages* .text.*3md5* .text.*4sha2* .text.*4glob* .text.*hashbrown*)
    *(.text.*clap* .text.*3std7process* .text.*3sys7process4unix*)
    *(.text.*hutchbox7seccomp* .text.*seccompiler* .text.*toolchain* .text.*7systemd*)
    *(.text.*6guards6search* .text.*6guards7secrets* .text.*6guards3git* .text.*6guards6drafts*)
    *(.text.*6guards7history* .text.*6guards4hide* .text.*6guards5names* .text.*6guards4Look*)
    *(.text.*guardian7planted* .text.*guardian6covers* .text.*guardian11file_grants* .text.*guardian8activity*)
    *(.text.*look_with* .text.*Authors4sort* .text.*hutchbox3git* .text.*4glob* .text.*sha[12]* .text.*7autorun*)
    *(.text.*supervisor6screen* .text.*4plan4hint* .text.*5watch6memory* .text.*5watch3cpu* .text.*7visitor*)
    *libc.a:*printf*(.text*) *libc.a:*scanf*(.text*) *libc.a:gconv*(.text*) *libc.a:strto*(.text*)
    *libc.a:w[fgs]*ops.o(.text*) *libc.a:*fileops.o(.text*) *libc.a:io[fgpsvw]*(.text*)
    *libc.a:*case*-*(.text*) *libc.a:*-sse*(.text*) *libc.a:*-rtm.o(.text*)
    *libc.a:*cpy-*(.text*) *libc.a:*cat-*(.text*) *libc.a:wcs*-*(.text*) *libc.a:wmem*-*(.text*)
    *libc.a:res*(.text*) *libc.a:*locale*(.text*) *libc.a:*gettext*(.text*) *libc.a:*msgcat*(.text*)
    *libc.a:plural*(.text*) *libc.a:mul*(.text*) *libc.a:if*(.text*) *libc.a:tsearch.o(.text*)
    *libc.a:dl-[cpv][lare][ocr]*(.text*) *libc.a:dl-deps.o(.text*) *libc.a:dl-trampoline.o(.text*)
    *libc.a:dl-open.o(.text*)
    *libc.a:dl-s[ocy]*(.text*) *libc.a:dl-ex*(.text*) *libc.a:dl-[hr][wu]*(.text*) *libc.a:dl[a-z]*(.text*)
    *libc.a:*ssse3.o(.text*) *libc.a:spawn*(.text*) *libc.a:exec*(.text*) *libc.a:strstr*(.text*)
    *libc.a:l10nflist.o(.text*) *libc.a:divrem.o(.text*) *libc.a:*qsort.o(.text*) *libc.a:tpp.o(.text*)
    *libgcc_eh.a:unwind-dw2.o(.text*) *libgcc.a:(.text*)
  }
} INSERT BEFORE .text;
