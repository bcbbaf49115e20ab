#include <stint/data/token_dataset.ipp>
