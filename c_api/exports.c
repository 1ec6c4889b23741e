// SPDX-License-Identifier: GPL-2.0
/* The C exports, which c_api.rs and the files beside this one define. */

#define RDMA_RW_RS_NO_REBIND
#include <linux/export.h>
#include <rdma_rw_rs.h>

EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_init);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_destroy);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_init_bvec);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_destroy_bvec);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_signature_init);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_destroy_signature);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_wrs);
EXPORT_SYMBOL_GPL(rs_rdma_rw_ctx_post);
EXPORT_SYMBOL_GPL(rs_rdma_rw_mr_factor);
EXPORT_SYMBOL_GPL(rs_rdma_rw_max_send_wr);
EXPORT_SYMBOL_GPL(rs_ib_mr_pool_init);
EXPORT_SYMBOL_GPL(rs_ib_mr_pool_get);
EXPORT_SYMBOL_GPL(rs_ib_mr_pool_put);
EXPORT_SYMBOL_GPL(rs_ib_mr_pool_destroy);
EXPORT_SYMBOL_GPL(rs_rdma_create_qp);
EXPORT_SYMBOL_GPL(rs_rdma_destroy_qp);
EXPORT_SYMBOL_GPL(rs_ib_create_qp_kernel);
EXPORT_SYMBOL_GPL(rs_ib_destroy_qp_user);
