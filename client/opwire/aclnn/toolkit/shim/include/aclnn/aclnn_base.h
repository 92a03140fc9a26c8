/* What every operator's header needs. */
#ifndef OPWIRE_ACLNN_ACLNN_BASE_H
#define OPWIRE_ACLNN_ACLNN_BASE_H

#include "acl_meta.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Operators need no setting up here, so these only succeed. */
aclnnStatus aclnnInit(const char *configPath);
aclnnStatus aclnnFinalize(void);

#ifdef __cplusplus
}
#endif
#endif
