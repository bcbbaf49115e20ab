#include <stint/job/detail/session.ipp>
#include <stint/job/detail/term.ipp>
#include <stint/job/detail/term_commit.ipp>
#include <stint/job/detail/term_restore.ipp>
#include <stint/job/detail/term_saves.ipp>
