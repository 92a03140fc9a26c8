/* The runtime: devices, memory, streams and events. */
#ifndef OPWIRE_ACL_ACL_H
#define OPWIRE_ACL_ACL_H

#include "acl_base.h"
#include "acl_rt.h"

#endif
