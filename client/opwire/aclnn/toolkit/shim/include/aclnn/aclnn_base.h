/* What every operator's header needs. */
#ifndef OPWIRE_ACLNN_ACLNN_BASE_H
#define OPWIRE_ACLNN_ACLNN_BASE_H

#include "acl_meta.h"

#endif
