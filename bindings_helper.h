/* SPDX-License-Identifier: GPL-2.0 */
/* bindgen's input. Kbuild keeps what the RDMA headers and this project's headers declare. */

#include <rdma/ib_verbs.h>
#include <rdma/iw_cm.h>
#include <rdma/mr_pool.h>
#include <rdma/rdma_cm.h>
#include <rdma/rw.h>

#include "observe/counters.h"
#include "observe/hooks.h"
#include "sys/parameters.h"
#include "sys/shims.h"
#include "verbs/shims.h"
