// SPDX-License-Identifier: GPL-2.0
/* It serves one listener and one connection at a time, and checks nothing. */

#include <linux/netdevice.h>
#include <rdma/iw_cm.h>

#include "loopback.h"

#define CQ_SIZE (2 * LOOPBACK_QUEUE)

struct loopback {
	struct ib_device ib;
};

struct loopback_pd {
	struct ib_pd ib;
};

struct loopback_cq {
	struct ib_cq ib;
	bool armed;
	u32 head, tail;
	struct {
		struct ib_cqe *cqe;
		enum ib_wc_opcode opcode;
		u32 len;
	} ring[CQ_SIZE];
};

struct loopback_qp {
	struct ib_qp ib;
	struct loopback_qp *peer;
	u32 head, tail;
	struct ib_cqe *receives[LOOPBACK_QUEUE];
};

#define to_cq(cq) container_of(cq, struct loopback_cq, ib)
#define to_qp(qp) container_of(qp, struct loopback_qp, ib)

/* Guards the rings. */
static DEFINE_SPINLOCK(lock);
static struct iw_cm_id *listener, *active;
/* By QP number, in turn. */
static struct loopback_qp *qps[2];
static u32 last_qp, last_key;

static int query_device(struct ib_device *dev, struct ib_device_attr *attr, struct ib_udata *udata)
{
	attr->device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS;
	attr->kernel_cap_flags = IBK_LOCAL_DMA_LKEY;
	attr->max_qp_wr = LOOPBACK_QUEUE;
	attr->max_cqe = CQ_SIZE;
	attr->max_mr = SZ_1K;
	attr->max_send_sge = 4;
	attr->max_recv_sge = 4;
	attr->max_sge_rd = 1;
	attr->max_qp_rd_atom = 16;
	attr->max_qp_init_rd_atom = 16;
	attr->max_fast_reg_page_list_len = 256;
	return 0;
}

static int query_port(struct ib_device *dev, u32 port, struct ib_port_attr *attr)
{
	attr->state = IB_PORT_ACTIVE;
	attr->gid_tbl_len = 1;
	attr->max_msg_sz = SZ_1G;
	return 0;
}

static int query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	struct net_device *netdev = ib_device_get_netdev(dev, port);

	memset(gid, 0, sizeof(*gid));
	memcpy(gid, netdev->dev_addr, ETH_ALEN);
	dev_put(netdev);
	return 0;
}

static int get_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *immutable)
{
	immutable->gid_tbl_len = 1;
	immutable->core_cap_flags = RDMA_CORE_PORT_IWARP;
	return 0;
}

static int pd_nothing(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	return 0;
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	return 0;
}

static void complete_request(struct ib_cq *ib, struct ib_cqe *cqe, enum ib_wc_opcode op, u32 len)
{
	struct loopback_cq *cq = to_cq(ib);
	u32 at = cq->tail++ % CQ_SIZE;

	cq->ring[at].cqe = cqe;
	cq->ring[at].opcode = op;
	cq->ring[at].len = len;
	if (cq->armed) {
		cq->armed = false;
		ib->comp_handler(ib, ib->cq_context);
	}
}

static int poll_cq(struct ib_cq *ib, int most, struct ib_wc *wc)
{
	struct loopback_cq *cq = to_cq(ib);
	int count;

	guard(spinlock_irqsave)(&lock);
	for (count = 0; count < most && cq->head != cq->tail; count++) {
		u32 at = cq->head++ % CQ_SIZE;

		wc[count] = (struct ib_wc){
			.wr_cqe = cq->ring[at].cqe,
			.opcode = cq->ring[at].opcode,
			.byte_len = cq->ring[at].len,
		};
	}
	return count;
}

static int req_notify_cq(struct ib_cq *ib, enum ib_cq_notify_flags flags)
{
	struct loopback_cq *cq = to_cq(ib);

	guard(spinlock_irqsave)(&lock);
	cq->armed = true;
	return cq->head != cq->tail;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	qp->qp_num = ++last_qp + 1;
	qps[qp->qp_num % 2] = to_qp(qp);
	return 0;
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	return 0;
}

static int query_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask,
		    struct ib_qp_init_attr *init)
{
	return -EOPNOTSUPP;
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	return 0;
}

static void qp_nothing(struct ib_qp *qp)
{
}

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	struct loopback_qp *peer = to_qp(qp)->peer;

	guard(spinlock_irqsave)(&lock);
	for (; wr; wr = wr->next) {
		if (wr->opcode == IB_WR_SEND)
			complete_request(peer->ib.recv_cq,
					 peer->receives[peer->head++ % LOOPBACK_QUEUE], IB_WC_RECV,
					 wr->sg_list->length);
		if (wr->send_flags & IB_SEND_SIGNALED)
			complete_request(qp->send_cq, wr->wr_cqe, IB_WC_SEND, 0);
	}
	return 0;
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct loopback_qp *qp = to_qp(ib);

	guard(spinlock_irqsave)(&lock);
	qp->receives[qp->tail++ % LOOPBACK_QUEUE] = wr->wr_cqe;
	return 0;
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 depth)
{
	struct ib_mr *mr = kzalloc_obj(*mr);

	if (!mr)
		return ERR_PTR(-ENOMEM);
	mr->lkey = ++last_key << 8;
	mr->rkey = mr->lkey;
	return mr;
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	kfree(mr);
	return 0;
}

static int set_page(struct ib_mr *mr, u64 addr)
{
	return 0;
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *sg, int nents, unsigned int *offset)
{
	return ib_sg_to_pages(mr, sg, nents, offset, set_page);
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 len, u64 iova, int access,
				 struct ib_dmah *dmah, struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_qp *get_qp(struct ib_device *dev, int number)
{
	return &qps[number % 2]->ib;
}

static int report(struct iw_cm_id *to, enum iw_cm_event_type type)
{
	struct iw_cm_event event = { .event = type, .ird = 16, .ord = 16 };

	event.local_addr = to == active ? active->local_addr : active->remote_addr;
	event.remote_addr = to == active ? active->remote_addr : active->local_addr;
	return to->event_handler(to, &event);
}

static int create_listen(struct iw_cm_id *id, int backlog)
{
	listener = id;
	return 0;
}

static int destroy_listen(struct iw_cm_id *id)
{
	return 0;
}

static int connect_to_listener(struct iw_cm_id *id, struct iw_cm_conn_param *param)
{
	active = id;
	return report(listener, IW_CM_EVENT_CONNECT_REQUEST);
}

static int accept_request(struct iw_cm_id *id, struct iw_cm_conn_param *param)
{
	qps[0]->peer = qps[1];
	qps[1]->peer = qps[0];
	return report(id, IW_CM_EVENT_ESTABLISHED) ?: report(active, IW_CM_EVENT_CONNECT_REPLY);
}

static int reject_request(struct iw_cm_id *id, const void *data, u8 len)
{
	return 0;
}

static const struct ib_device_ops ops = {
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.get_port_immutable = get_port_immutable,
	.alloc_pd = pd_nothing,
	.dealloc_pd = pd_nothing,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.create_qp = create_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.destroy_qp = destroy_qp,
	.drain_sq = qp_nothing,
	.drain_rq = qp_nothing,
	.post_send = post_send,
	.post_recv = post_recv,
	.alloc_mr = alloc_mr,
	.dereg_mr = dereg_mr,
	.map_mr_sg = map_mr_sg,
	.get_dma_mr = get_dma_mr,
	.reg_user_mr = reg_user_mr,
	.iw_get_qp = get_qp,
	.iw_add_ref = qp_nothing,
	.iw_rem_ref = qp_nothing,
	.iw_create_listen = create_listen,
	.iw_destroy_listen = destroy_listen,
	.iw_connect = connect_to_listener,
	.iw_accept = accept_request,
	.iw_reject = reject_request,
	INIT_RDMA_OBJ_SIZE(ib_pd, loopback_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, loopback_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, loopback_qp, ib),
};

struct ib_device *loopback_create(struct net_device *netdev, struct device *dma)
{
	struct loopback *dev = ib_alloc_device(loopback, ib);
	int ret;

	if (!dev)
		return ERR_PTR(-ENOMEM);
	dev->ib.phys_port_cnt = 1;
	dev->ib.num_comp_vectors = 1;
	dev->ib.node_type = RDMA_NODE_RNIC;
	dev->ib.iw_driver_flags = IW_F_NO_PORT_MAP;
	ib_set_device_ops(&dev->ib, &ops);
	ret = ib_device_set_netdev(&dev->ib, netdev, 1) ?:
	      ib_register_device(&dev->ib, "loopback%d", dma);
	if (ret) {
		ib_dealloc_device(&dev->ib);
		return ERR_PTR(ret);
	}
	return &dev->ib;
}
